// A correction of simulation, exported by flowmorph $version. It needs C++17 and GCC or clang, and no library.
// The functions are thread-safe and allocate no heap memory. Call them for simulation only.
//
//   $namespace::correct(inputs, ${seed_arguments}corrected$extra_arguments);
//   $namespace::correct_many(count, inputs, ${seed_arguments}corrected$extra_arguments);
//
// `inputs` are, in this order: $input_names.
// `corrected` receives the first $n_features of them. The functions are documented at the end of this file.
$extra_comments#ifndef FLOWMORPH_MODEL_$fingerprint
#define FLOWMORPH_MODEL_$fingerprint

$library
// The digest in the namespace keeps the linker from merging the inline definitions of different models.
namespace $library_namespace::model_$fingerprint {
namespace detail {
$constants
}

inline constexpr const char* digest = $digest;
inline constexpr const char* input_names[] = {$input_names};
inline constexpr std::size_t n_inputs = $n_inputs, n_features = $n_features, n_replicas = $n_replicas;

// `down` and `up` apply $strengths times the nominal correction.
enum Variant : int { nominal, down, up };
constexpr Variant replica(int i) { return Variant(i < 0 ? -1 : up + 1 + i); }

// Returns whether this build reproduces the model's check rows. The first correction checks this, and throws if not.
inline bool check() { return detail::verify_check_rows(); }

// Corrects `count` objects. `inputs` is [count][n_inputs] and `corrected` is [count][n_features]; they must not overlap.
// Each other column is an array with a value for each object, or one scalar for all, such as the event number.
${template_many}inline void correct_many(std::size_t count, const float* inputs, ${seed_parameters_many}float* corrected$extra_parameters, Variant variant = nominal) {
  using namespace detail;
  for (std::size_t i = 0; i < count; ++i)
    for (std::size_t k = 0; k < n_features; ++k) corrected[i * n_features + k] = inputs[i * n_inputs + k];
$statements
}

// Corrects one object. `corrected` may be the same array as `inputs`.
${template_one}inline void correct(const float* inputs, ${seed_parameters_one}float* corrected$extra_parameters, Variant variant) {
  float inputs_copy[n_inputs];
  __builtin_memcpy(inputs_copy, inputs, sizeof inputs_copy);
  correct_many(1, inputs_copy, ${seed_arguments}corrected$extra_arguments, variant);
}
${template_one}inline void correct(const float* inputs, ${seed_parameters_one}float* corrected$extra_parameters) {
  correct(inputs, ${seed_arguments}corrected$extra_arguments, nominal);
}
}

namespace $namespace {
using namespace $library_namespace::model_$fingerprint;
}
#endif
