// A function of one f32 row that no matmul has taken in. A block has WIDTH of its values.
// Grid: (rows, runs).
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
  const void* up;  // [row][OTHER_STRIDE]: bf16 if OTHER_NARROW, else f32

  DEVICE auto prepare(const float*) const {
    return [up = up](u32 i, float value) {
      const u64 at = u64(blockIdx.x) * S::OTHER_STRIDE + i;
      if constexpr (S::OTHER_NARROW) return gated<S>(value, unpack_bf16(static_cast<const u16*>(up)[at]).x);
      else return gated<S>(value, static_cast<const float*>(up)[at]);
    };
  }
};

template <class S> struct Added {
  const float* other;  // [row][OTHER_STRIDE]

  DEVICE auto prepare(const float*) const {
    const float* own = other + u64(blockIdx.x) * S::OTHER_STRIDE;
    return [own](u32 i, float value) { return value + own[i]; };
  }
};

template <class S> struct TimesSigmoid {
  const float* logits;  // [row][OTHER_STRIDE], of which one

  DEVICE auto prepare(const float*) const {
    const float weight = times_sigmoid(1.0f, logits[u64(blockIdx.x) * S::OTHER_STRIDE]);
    return [weight](u32, float value) { return value * weight; };
  }
};

template <class S> struct Scaled {
  const float* by;  // [1]

  DEVICE auto prepare(const float*) const {
    return [by = *by](u32, float value) { return value * by; };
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
    const float* row = input + u64(blockIdx.x) * S::IN_STRIDE + blockIdx.y * S::WIDTH;
    const auto apply = function.prepare(row);
    for (u32 i = threadIdx.x; i < S::WIDTH; i += S::THREADS) {
      const u64 at = u64(blockIdx.x) * S::OUT_STRIDE + blockIdx.y * S::WIDTH + i;
      const float result = apply(i, row[i]);
      if constexpr (S::NARROW) static_cast<Element*>(out)[at] = narrow(result);
      else if constexpr (S::ADDS) static_cast<float*>(out)[at] += result;
      else static_cast<float*>(out)[at] = result;
    }
  }
};
