// Rope's cosines and sines, worked out once a step for all layers.

// Grid: (rows).
template <class S> struct Angles {
  const u32* count;
  const Row* rows;
  const float* frequencies;  // [PAIRS]
  float2* angles;            // [row][PAIRS]: cosine, sine

  DEVICE void run() const {
    await_earlier_kernels();
    if (blockIdx.x >= *count || threadIdx.x >= S::PAIRS) return;
    // The angle is an f32 product, as in the reference. Whole turns come off in double precision.
    const float angle = float(rows[blockIdx.x].position) * frequencies[threadIdx.x];
    const double turns = double(angle) * 0.15915494309189535;
    float sine, cosine;
    sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
    angles[blockIdx.x * S::PAIRS + threadIdx.x] = {cosine * S::AMPLITUDE, sine * S::AMPLITUDE};
  }
};

// Element `i` of the values that `value(i)` gives, once rope has turned those from S::TURNED.
template <class S, class Value> DEVICE float turned(Value value, u32 i, const float2* angles) {
  const u32 within = i - S::TURNED;
  if (within >= 2 * S::PAIRS) return value(i);
  const bool second = S::NEIGHBOURS ? within % 2 : within >= S::PAIRS;
  const u32 apart = S::NEIGHBOURS ? 1 : S::PAIRS;
  const float2 angle = angles[S::NEIGHBOURS ? within / 2 : within % S::PAIRS];
  const float other = second ? value(i - apart) : -value(i + apart);
  return value(i) * angle.x + other * angle.y;
}
