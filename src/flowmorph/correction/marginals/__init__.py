"""Estimate each coordinate's marginal distribution, before the flow is fitted."""
