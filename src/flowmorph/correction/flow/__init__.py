"""The conditional flow of `model/transform.py`: its networks, its float64 reference, and its fused kernel."""
