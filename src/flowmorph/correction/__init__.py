"""Morph simulated objects so that their distribution matches that of data."""
