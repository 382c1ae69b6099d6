"""Train a correction from the rows of simulation and data."""
