"""The jet flows, each as a torch module (for training, and as the float64 reference) and as a SIMD kernel."""
