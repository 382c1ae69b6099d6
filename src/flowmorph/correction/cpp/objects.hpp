// Gathers single objects into the kernel's matrices, and scatters the results back.
[[noreturn]] inline void fail(const char* message) {
#ifdef __cpp_exceptions
  throw std::runtime_error(message);
#else
  std::fprintf(stderr, "%s\n", message);
  std::abort();
#endif
}

constexpr int SCRATCH_BUFFER_COUNT = sizeof(Scratch) / sizeof(float*);
struct Model {
  Plan plan;
  Int scratch_sizes[SCRATCH_BUFFER_COUNT];  // in slots, each of which holds one float for every SIMD lane
};

// A stack buffer for the rows of one kernel call. SCRATCH_SLOTS is at least the sum of a model's scratch_sizes.
template <int INPUTS, int SEEDS, int FEATURES, int SCRATCH_SLOTS>
struct Block {
  struct Row { float inputs[INPUTS], seeds[SEEDS], outputs[FEATURES + 1]; };  // the kernel's last output is the status
  Row rows[MAX_ROWS];

  // Computes the outputs of the first `count` rows.
  void run_kernel(const Model& model, Int label_count, Int count) {
    alignas(64) float memory[(INPUTS + SEEDS + FEATURES + 1 + SCRATCH_SLOTS) * MAX_ROWS];
    const Kernel kernel = select_kernel(count);
    const Int padded_count = (count + kernel.width - 1) / kernel.width * kernel.width;
    const Matrix inputs{memory, {INPUTS, padded_count}};
    const Matrix seeds{inputs + INPUTS * padded_count, {SEEDS, padded_count}};
    const Matrix outputs{seeds + SEEDS * padded_count, {FEATURES + 1, padded_count}};

    float* buffers[SCRATCH_BUFFER_COUNT];
    float* next_buffer = outputs + (FEATURES + 1) * padded_count;
    for (int k = 0; k < SCRATCH_BUFFER_COUNT; ++k) {
      buffers[k] = next_buffer;
      next_buffer += model.scratch_sizes[k] * kernel.width;
    }
    Scratch scratch;
    __builtin_memcpy(&scratch, buffers, sizeof scratch);
    Plan plan = model.plan;
    plan.labels = label_count;

    for (Int i = 0; i < padded_count; ++i) {
      const Row& row = rows[i < count ? i : 0];  // the padding repeats the first row
      for (int k = 0; k < INPUTS; ++k) inputs.data[k * padded_count + i] = row.inputs[k];
      // The bits of a label may form a signalling NaN, which an assignment need not preserve.
      for (int k = 0; k < SEEDS; ++k) __builtin_memcpy(&seeds.data[k * padded_count + i], &row.seeds[k], sizeof(float));
    }
    kernel.run(plan, inputs, seeds, outputs, scratch);
    for (Int i = 0; i < count; ++i)
      for (int k = 0; k < FEATURES; ++k) rows[i].outputs[k] = outputs.data[k * padded_count + i];
  }

  // Corrects `count` objects. load_row(i, row) fills the inputs and seeds of object i, or returns false to skip it.
  // store_row(i, row) receives its outputs, unless is_within(inputs) is false before or after the correction.
  template <class Load, class Within, class Store>
  void correct(const Model& model, Int label_count, std::size_t count, Load load_row, Within is_within, Store store_row) {
    std::size_t object_indices[MAX_ROWS];
    Int pending_count = 0;
    for (std::size_t i = 0; i < count; ++i) {
      Row& next_row = rows[pending_count];
      if (load_row(i, next_row) && is_within(next_row.inputs)) object_indices[pending_count++] = i;
      const bool should_flush = pending_count == MAX_ROWS || (i + 1 == count && pending_count > 0);
      if (!should_flush) continue;
      run_kernel(model, label_count, pending_count);
      for (Int j = 0; j < pending_count; ++j) {
        float corrected_inputs[INPUTS];
        for (int k = 0; k < INPUTS; ++k) corrected_inputs[k] = (k < FEATURES ? rows[j].outputs : rows[j].inputs)[k];
        if (is_within(corrected_inputs)) store_row(object_indices[j], rows[j]);
      }
      pending_count = 0;
    }
  }

  // Returns whether the kernels of all SIMD widths reproduce `count` check rows. The arrays are row-major:
  // `inputs` is [count][INPUTS], `seeds` is [count][SEEDS], and `expected` and `tolerance` are [count][FEATURES].
  bool verify_rows(const Model& model, Int label_count, Int count, const float* inputs, const float* seeds,
                   const float* expected, const float* tolerance, int max_mismatch_count) {
    for (const Int batch_size : {MAX_ROWS, Int(4), Int(1)}) {
      int mismatch_count = 0;
      for (Int start = 0; start < count; start += batch_size) {
        const Int row_count = count - start < batch_size ? count - start : batch_size;
        for (Int i = 0; i < row_count; ++i) {
          __builtin_memcpy(rows[i].inputs, inputs + (start + i) * INPUTS, sizeof rows[i].inputs);
          __builtin_memcpy(rows[i].seeds, seeds + (start + i) * SEEDS, sizeof rows[i].seeds);
        }
        run_kernel(model, label_count, row_count);
        for (Int i = 0; i < row_count; ++i) {
          const Int offset = (start + i) * FEATURES;
          bool is_close = true;
          for (int k = 0; k < FEATURES; ++k)
            is_close &= std::abs(rows[i].outputs[k] - expected[offset + k]) <= tolerance[offset + k];
          if (!is_close) ++mismatch_count;
        }
      }
      if (mismatch_count > max_mismatch_count) return false;
    }
    return true;
  }
};

// Stores the 64 bits of `label` in two seeds. An integer value gives the same bits in any type.
template <class Number> void store_label(float* seeds, Number label) {
  std::uint64_t word;
  const double value = static_cast<double>(label);
  if constexpr (std::is_integral_v<Number>) word = static_cast<std::uint64_t>(label);
  else if (value == std::rint(value) && std::abs(value) < 0x1p63) word = static_cast<std::uint64_t>(static_cast<Int>(value));
  else __builtin_memcpy(&word, &value, sizeof word);
  const std::uint32_t halves[] = {static_cast<std::uint32_t>(word), static_cast<std::uint32_t>(word >> 32)};
  __builtin_memcpy(seeds, halves, sizeof halves);
}

// Returns the value of `column` for object i. A scalar is broadcast to all objects.
template <class Column> auto get_value(const Column& column, [[maybe_unused]] std::size_t i) {
  if constexpr (std::is_arithmetic_v<Column>) return column;
  else return static_cast<std::decay_t<decltype(column[i])>>(column[i]);
}
