// The primitives of compiler/simd/vector_types.py. A value is REGISTERS vectors of PER_REGISTER floats, with a row in each lane.
constexpr Int WIDTH = REGISTERS * PER_REGISTER;
#define FLOWMORPH_FOR_REGISTERS _Pragma("GCC unroll 2") for (int r = 0; r < REGISTERS; ++r)

template <class To, class From> FLOWMORPH_INLINE To cast_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
template <class To, class From> FLOWMORPH_INLINE To convert_lanes(From from) {
  if constexpr (std::is_arithmetic_v<From>) return static_cast<To>(from);
  else return __builtin_convertvector(from, To);
}

struct FloatVector {
  Floats data[REGISTERS];
  FloatVector() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  FLOWMORPH_INLINE FloatVector(Number number) { FLOWMORPH_FOR_REGISTERS data[r] = static_cast<float>(number) - Floats{}; }
};
struct Mask { Integers data[REGISTERS]; };
struct UInt64Vector { std::uint64_t data[WIDTH]; };

#define FLOWMORPH_DEFINE(Result, head, value) \
  FLOWMORPH_INLINE Result head { Result result; FLOWMORPH_FOR_REGISTERS result.data[r] = value; return result; }
#define FLOWMORPH_OPERATOR(Result, symbol) \
  FLOWMORPH_DEFINE(Result, operator symbol(FloatVector a, FloatVector b), a.data[r] symbol b.data[r])
FLOWMORPH_OPERATOR(FloatVector, +) FLOWMORPH_OPERATOR(FloatVector, -) FLOWMORPH_OPERATOR(FloatVector, /)
// With -ffp-contract=fast, clang ignores pragmas and fuses a product with a later sum, unless an empty asm hides it.
FLOWMORPH_INLINE Floats prevent_contraction(Floats product) {
#if defined(__clang__) && FLOWMORPH_X86
  __asm__("" : "+v"(product));
#elif defined(__clang__) && defined(__aarch64__)
  __asm__("" : "+w"(product));
#endif
  return product;
}
FLOWMORPH_DEFINE(FloatVector, operator*(FloatVector a, FloatVector b), prevent_contraction(a.data[r] * b.data[r]))
FLOWMORPH_OPERATOR(Mask, <) FLOWMORPH_OPERATOR(Mask, <=) FLOWMORPH_OPERATOR(Mask, ==)
FLOWMORPH_OPERATOR(Mask, >) FLOWMORPH_OPERATOR(Mask, >=)
FLOWMORPH_DEFINE(Mask, operator&(Mask a, Mask b), a.data[r] & b.data[r])
FLOWMORPH_DEFINE(FloatVector, splat(FloatVector a), a.data[r])
FLOWMORPH_DEFINE(FloatVector, sqrt(FloatVector a), native_sqrt(a.data[r]))
FLOWMORPH_DEFINE(FloatVector, rint(FloatVector a), native_rint(a.data[r]))
FLOWMORPH_DEFINE(FloatVector, multiply_add(FloatVector a, FloatVector b, FloatVector c), native_fma(a.data[r], b.data[r], c.data[r]))
FLOWMORPH_DEFINE(FloatVector, absolute(FloatVector a), cast_bits<Floats>(cast_bits<Integers>(a.data[r]) & 0x7FFFFFFF))
FLOWMORPH_DEFINE(FloatVector, where(Mask mask, FloatVector a, FloatVector b), mask.data[r] ? a.data[r] : b.data[r])
FLOWMORPH_DEFINE(FloatVector, minimum(FloatVector a, FloatVector b), native_min(a.data[r], b.data[r]))
FLOWMORPH_DEFINE(FloatVector, maximum(FloatVector a, FloatVector b), native_max(a.data[r], b.data[r]))
FLOWMORPH_DEFINE(FloatVector, power_of_two(FloatVector n), cast_bits<Floats>((convert_lanes<Integers>(n.data[r]) + 127) << 23))
FLOWMORPH_DEFINE(FloatVector, exponent(FloatVector a), convert_lanes<Floats>((cast_bits<Integers>(a.data[r]) >> 23) - 127))

FLOWMORPH_INLINE FloatVector load(const float* array, Int start) {
  FloatVector result;
  FLOWMORPH_FOR_REGISTERS __builtin_memcpy(&result.data[r], array + start + r * PER_REGISTER, sizeof(Floats));
  return result;
}
FLOWMORPH_INLINE void store(float* array, Int start, FloatVector value) {
  FLOWMORPH_FOR_REGISTERS __builtin_memcpy(array + start + r * PER_REGISTER, &value.data[r], sizeof(Floats));
}
FLOWMORPH_DEFINE(FloatVector, gather(const float* array, Int start, FloatVector i), native_gather(array + start, convert_lanes<Integers>(i.data[r])))

#define FLOWMORPH_DEFINE_UINT64(head, value) \
  FLOWMORPH_INLINE UInt64Vector head { UInt64Vector result; for (int i = 0; i < WIDTH; ++i) result.data[i] = value; return result; }
#define FLOWMORPH_UINT64_OPERATOR(symbol) \
  FLOWMORPH_DEFINE_UINT64(operator symbol(const UInt64Vector& a, const UInt64Vector& b), a.data[i] symbol b.data[i]) \
  FLOWMORPH_DEFINE_UINT64(operator symbol(const UInt64Vector& a, Int b), a.data[i] symbol static_cast<std::uint64_t>(b))
FLOWMORPH_UINT64_OPERATOR(+) FLOWMORPH_UINT64_OPERATOR(*) FLOWMORPH_UINT64_OPERATOR(&) FLOWMORPH_UINT64_OPERATOR(^)
FLOWMORPH_UINT64_OPERATOR(>>)  // a mask always follows, so the sign does not matter
FLOWMORPH_INLINE UInt64Vector to_bits(FloatVector a) {
  std::uint32_t lanes[WIDTH];
  __builtin_memcpy(lanes, &a, sizeof lanes);
  UInt64Vector result;
  for (int i = 0; i < WIDTH; ++i) result.data[i] = lanes[i];
  return result;
}
FLOWMORPH_INLINE FloatVector to_float(const UInt64Vector& integers) {
  float lanes[WIDTH];
  for (int i = 0; i < WIDTH; ++i) lanes[i] = static_cast<float>(static_cast<std::int32_t>(integers.data[i]));
  return load(lanes, 0);
}

template <class T, int N> struct Tuple {
  T data[N];
  FLOWMORPH_INLINE T operator[](Int i) const { return data[i]; }
};
template <class T, class... Others>
FLOWMORPH_INLINE Tuple<T, 1 + sizeof...(Others)> tuple(T first, Others... others) { return {{first, others...}}; }
template <class T> FLOWMORPH_INLINE T load_scalar(const T* array, Int index) { return array[index]; }
template <class T> FLOWMORPH_INLINE T* address(T* array, Int start) { return array + start; }
FLOWMORPH_INLINE float* address(const Matrix& matrix, Int start) { return matrix.data + start; }
template <class Record> FLOWMORPH_INLINE Record addresses(const Record& record) { return record; }
FLOWMORPH_INLINE Int min_int(Int a, Int b) { return a < b ? a : b; }
FLOWMORPH_INLINE Int max_int(Int a, Int b) { return a > b ? a : b; }
#if FLOWMORPH_ONE_LANE  // With one row, the four sums of a dense layer fill a register. Overload resolution prefers this to the template.
FLOWMORPH_INLINE Tuple<FloatVector, 4> add_products(const float* weights, Int offset, float* source, Int inputs, FloatVector a, FloatVector b, FloatVector c, FloatVector d) {
  __m128 sums{a.data[0], b.data[0], c.data[0], d.data[0]};
  for (Int i = 0; i < inputs; ++i) sums = _mm_fmadd_ps(_mm_set1_ps(source[i]), _mm_loadu_ps(weights + offset + 4 * i), sums);
  return {{sums[0], sums[1], sums[2], sums[3]}};
}
#endif
#undef FLOWMORPH_ONE_LANE
#undef FLOWMORPH_FOR_REGISTERS
#undef FLOWMORPH_DEFINE
#undef FLOWMORPH_OPERATOR
#undef FLOWMORPH_DEFINE_UINT64
#undef FLOWMORPH_UINT64_OPERATOR
