"""Engines, which run one model on one device, and their per-process cache."""
