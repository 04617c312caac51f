// A function of one f32 row that no matmul has taken in. Grid: (rows).
//
// A function's `prepare` is called by the whole block. It gives what turns a column and its value
// into the result.

template <class S> struct Copy {
  u64 unused;

  DEVICE auto prepare(const float*) const {
    return [](u32, float value) { return value; };
  }
};

template <class S> struct Normalised {
  const float* gain;  // [WIDTH]

  DEVICE auto prepare(const float* row) const {
    float sum = 0;
    for (u32 i = threadIdx.x; i < S::WIDTH; i += S::THREADS) sum = fmaf(row[i], row[i], sum);
    const float scale = rsqrtf(fold_block<S::THREADS>(sum, Sum{}) * (1.0f / S::WIDTH) + S::EPS);
    return [scale, gain = gain](u32 i, float value) { return value * scale * gain[i]; };
  }
};

template <class S> struct Gated {
  const float* up;  // [row][UP_STRIDE]

  DEVICE auto prepare(const float*) const {
    const float* own = up + u64(blockIdx.x) * S::UP_STRIDE;
    return [own](u32 i, float value) { return activate<S::ACTIVATION>(value) * own[i]; };
  }
};

template <class S, class Function> struct Map {
  const u32* count;
  const float* input;  // [row][IN_STRIDE]
  Function function;
  void* out;  // [row][OUT_STRIDE]: at the precision if NARROW, else f32, which ADDS adds to

  DEVICE void run() const {
    await_earlier_kernels();
    if (blockIdx.x >= *count) return;
    const float* row = input + u64(blockIdx.x) * S::IN_STRIDE;
    const auto apply = function.prepare(row);
    for (u32 i = threadIdx.x; i < S::WIDTH; i += S::THREADS) {
      const u64 at = u64(blockIdx.x) * S::OUT_STRIDE + i;
      const float result = apply(i, row[i]);
      if constexpr (S::NARROW) static_cast<Element*>(out)[at] = narrow(result);
      else if constexpr (S::ADDS) static_cast<float*>(out)[at] += result;
      else static_cast<float*>(out)[at] = result;
    }
  }
};
