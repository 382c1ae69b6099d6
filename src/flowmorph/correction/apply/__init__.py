"""Correct events and arrays in memory."""
