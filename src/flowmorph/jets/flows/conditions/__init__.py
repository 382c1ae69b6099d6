"""The conditions of a jet flow, and the density from which they are sampled."""
