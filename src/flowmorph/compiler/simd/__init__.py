"""The SIMD language of the fused kernels, and its CPU and CUDA targets. See "Writing a kernel" in the manual."""
