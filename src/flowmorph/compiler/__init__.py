"""The kernel language, its tracer, and its CPU, CUDA and C++ targets."""
