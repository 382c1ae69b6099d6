"""Jet generation: read jets, train a flow on them, generate new ones, and score the result."""
