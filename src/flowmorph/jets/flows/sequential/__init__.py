"""The autoregressive jet flow, which generates one particle at a time."""
