// NumPy's type promotion for expressions, so that an object on the boundary of a cut gets the same result as in Python.

// A literal in an expression. Like a Python scalar in NumPy (NEP 50), it takes the type of the other operand.
template <class T> struct WeakScalar {
  T value;
  template <class Other> explicit operator Other() const { return static_cast<Other>(value); }
};

template <class T> using FloatType = std::conditional_t<std::is_same_v<T, float>, float, double>;

// The type in which a binary operation on A and B is evaluated.
template <class A, class B> struct CommonType { using Type = std::conditional_t<std::is_same_v<A, B>, A, double>; };
template <class T> struct CommonType<T, WeakScalar<Int>> { using Type = T; };
template <class T> struct CommonType<T, WeakScalar<double>> { using Type = FloatType<T>; };
template <class T, class B> struct CommonType<WeakScalar<T>, B> : CommonType<B, WeakScalar<T>> {};

// Converts an integer or a bool to 64 bits. Floating-point values keep their type.
template <class T> auto widen_integer(T value) {
  if constexpr (std::is_integral_v<T> && (sizeof(T) < 8 || std::is_signed_v<T>)) return static_cast<Int>(value);
  else if constexpr (std::is_integral_v<T>) return static_cast<std::uint64_t>(value);
  else return value;
}

template <class T> auto to_floating(T value) { return static_cast<FloatType<T>>(value); }

// Returns the two's complement of an integer value, which may have a floating-point type. NaN and overflow give 0.
template <class T> std::uint64_t to_uint64(T value) {
  if constexpr (std::is_integral_v<T>) return static_cast<std::uint64_t>(value);
  else return std::abs(value) < 0x1p63 ? static_cast<std::uint64_t>(static_cast<Int>(value)) : 0;
}

// Python's a % b, which has the sign of b. An integer modulo 0 is 0, as in NumPy.
template <class T> T floor_mod(T a, T b) {
  T remainder = 0;
  if constexpr (std::is_floating_point_v<T>) remainder = std::fmod(a, b);
  else if (b != 0) remainder = a % b;
  return remainder != 0 && (remainder > 0) != (b > 0) ? remainder + b : remainder;
}

template <class Function, class A> auto apply_ufunc(Function function, A a) { return widen_integer(function(a)); }
template <class Function, class A, class B> auto apply_ufunc(Function function, A a, B b) {
  using T = typename CommonType<A, B>::Type;
  // volatile prevents the contraction of a product and the next sum into an FMA, which rounds differently.
  const volatile auto result = widen_integer(function(static_cast<T>(a), static_cast<T>(b)));
  return result;
}

// Returns whether an object passes a cut that evaluates to `value`. NaN fails.
template <class T> bool is_true(T value) {
  return static_cast<double>(value) != 0 && !std::isnan(static_cast<double>(value));
}
