// The RMS norm of a matmul's input. A few rows are normalised by every block of the matmul, more by
// a kernel of their own; both run `Norm::apply`.

constexpr u32 NORM_THREADS = 128;

template <class S> struct Norm {
  const u32* count;
  const Sample* samples;  // if SAMPLED, item i is the row of sample i
  const float* input;     // [row][IN_STRIDE]
  const float* gain;      // [IN_WIDTH]

  // The whole block calls this, but its size does not change the order of the sum.
  DEVICE void apply(u32 item, Element* out) const {
    static_assert(S::THREADS >= NORM_THREADS);
    __shared__ __align__(16) float sums[NORM_THREADS / 32];
    const float* row = input + u64(S::SAMPLED ? samples[item].row : item) * S::IN_STRIDE;
    if (threadIdx.x < NORM_THREADS) {
      float sum = 0;
#pragma unroll 8
      for (u32 start = 0; start < S::IN_WIDTH; start += 4 * NORM_THREADS) {
        const u32 i = start + 4 * threadIdx.x;
        const bool within = S::IN_WIDTH % (4 * NORM_THREADS) == 0 || i < S::IN_WIDTH;
        const float4 x = within ? load<float4>(row + i) : float4{};
        sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
      }
      sum = fold_lanes(sum, Sum{});
      if (lane() == 0) sums[warp()] = sum;
    }
    __syncthreads();
    const float4 parts = load<float4>(sums);
    const float scale = rsqrtf((parts.x + parts.y + parts.z + parts.w) * (1.0f / S::IN_WIDTH) + S::EPS);
#pragma unroll 8
    for (u32 start = 0; start < S::IN_WIDTH; start += 4 * S::THREADS) {
      const u32 i = start + 4 * threadIdx.x;
      if (S::IN_WIDTH % (4 * S::THREADS) != 0 && i >= S::IN_WIDTH) break;
      const float4 x = load<float4>(row + i), g = __ldg(reinterpret_cast<const float4*>(gain + i));
      store(out + i, pack({x.x * scale * g.x, x.y * scale * g.y, x.z * scale * g.z, x.w * scale * g.w}));
    }
    __syncthreads();
  }
};

// Grid: (items).
template <class S> struct Normalise {
  Norm<S> norm;
  Element* out;  // [item][IN_WIDTH]

  DEVICE void run() const {
    await_earlier_kernels();
    if (blockIdx.x < *norm.count) norm.apply(blockIdx.x, out + u64(blockIdx.x) * S::IN_WIDTH);
  }
};
