"""The spline, the optimizer and the training loop that the correction and the jet flows share, in torch."""
