// Definitions for all targets. The target is selected at run time from the CPU's features, not by compiler flags.
using Int = std::int64_t;
inline constexpr const float* NO_ARRAY = nullptr;

struct Matrix {  // shape (n_channels, n_rows)
  float* data;
  Int shape[2];
  operator float*() const { return data; }
};

// 512 or 256 if this processor has AVX-512, or AVX2 with FMA, and else 0. FLOWMORPH_VECTOR_BITS sets a limit.
inline int vector_bits() {
#if FLOWMORPH_X86
  static const int cpu_bits = [] {
    unsigned a, b, c, d, xcr0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_FMA) || !(c & bit_OSXSAVE)) return 0;
    __asm__("xgetbv" : "=a"(xcr0), "=d"(d) : "c"(0));  // the register state that the operating system enables
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2) || (xcr0 & 0x06) != 0x06) return 0;
    const int bits = (b & bit_AVX512F) && (b & bit_AVX512DQ) && (xcr0 & 0xE0) == 0xE0 ? 512 : 256;
    return bits < FLOWMORPH_VECTOR_BITS ? bits : FLOWMORPH_VECTOR_BITS;
  }();
  return cpu_bits;
#else
  return 0;
#endif
}
