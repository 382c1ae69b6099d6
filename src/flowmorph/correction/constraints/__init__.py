"""Infer the constraints that the training rows satisfy, and choose coordinates in which the flow preserves them."""
