"""The spline coupling flows of Käch et al."""
