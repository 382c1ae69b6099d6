"""Closure tests of a correction, and their report."""
