// Helpers for RDataFrame columns. In one event, a column is a scalar or a list with one value for each object.
template <class Column> std::size_t count_objects([[maybe_unused]] const Column& column) {
  if constexpr (std::is_arithmetic_v<Column>) return 1;
  else return column.size();
}

// Returns whether `column` is a scalar, or a list as long as the list `target`.
template <class Column, class Target>
bool can_broadcast([[maybe_unused]] const Column& column, [[maybe_unused]] const Target& target) {
  if constexpr (std::is_arithmetic_v<Column>) return true;
  else return !std::is_arithmetic_v<Target> && count_objects(target) == column.size();
}

// Returns element `index` of the innermost lists, or NaN where a list is too short. A negative index counts from the end.
template <class List> auto get_element(const List& list, Int index) {
  using T = typename List::value_type;
  const Int size = list.size();
  if constexpr (std::is_arithmetic_v<T>) {
    return -size <= index && index < size ? FloatType<T>(list[(index + size) % size]) : FloatType<T>(NAN);
  } else {
    ROOT::RVec<decltype(get_element(list[0], 0))> elements;
    for (const T& inner_list : list) elements.push_back(get_element(inner_list, index));
    return elements;
  }
}

// Returns column `field` of the (n_objects, field_count) `results`, in the shape of `original`. A NaN result means that
// the value is unchanged. The type is the one that Python gives: an integer feature keeps an integer type, and
// saturates at its limits, and any other is promoted with float.
template <bool IS_INTEGER, class Column>
auto extract_field(const Column& original, const ROOT::RVec<double>& results, std::size_t field, std::size_t field_count) {
  using Input = decltype(get_value(original, 0));
  using Promoted = std::conditional_t<std::is_same_v<Input, float> || sizeof(Input) < 4, float, double>;
  using Output = std::conditional_t<IS_INTEGER && std::is_integral_v<Input>, Input, Promoted>;
  const double min_value = double(std::numeric_limits<Output>::lowest());
  const double max_value = std::fmin(double(std::numeric_limits<Output>::max()), 0x1p62);
  ROOT::RVec<Output> values(count_objects(original));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double result = results[i * field_count + field];
    const double clipped = std::is_integral_v<Output> ? std::fmax(min_value, std::fmin(result, max_value)) : result;
    values[i] = std::isnan(result) ? static_cast<Output>(get_value(original, i)) : static_cast<Output>(clipped);
  }
  if constexpr (std::is_arithmetic_v<Column>) return Output(values[0]);
  else return values;
}
