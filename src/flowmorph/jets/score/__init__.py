"""Compare generated jets with a reference sample."""
