// The matmul for few items, whose time is that of reading the weights. A warp takes one segment of
// one strip, and streams it from memory straight into fragments, DEPTH chunks ahead. The first of
// those loads start while the kernel before this one is still running.
//
// Grid: (groups of BLOCK_ITEMS, strips / BLOCK_STRIPS, matrices).
template <class S, class Source, class Epilogue> struct StreamMatmul {
  using Weights = Chunk<S>;
  static constexpr u32 OCTETS = S::BLOCK_ITEMS / 8;
  static constexpr u32 CHUNKS = Packed<S>::CHUNKS;
  static constexpr u32 SUM_BYTES = S::SEGMENTS > 1 ? S::THREADS * OCTETS * sizeof(StripSums) : 0;
  static constexpr u32 SHARED_BYTES = SUM_BYTES + Source::STAGED_BYTES;
  static_assert(S::THREADS == 32 * S::BLOCK_STRIPS * S::SEGMENTS, "a warp for each segment");

  Operands<S, Source, Epilogue> operands;

  static DEVICE Weights fetch(Packed<S> matrix, u32 strip, u32 chunk) {
    Weights weights;
    UNROLL for (u32 v = 0; v < Weights::VECTORS; v++) {
      weights.vectors[v] = load_once(matrix.values(strip, chunk) + 512 * v + 16 * lane());
    }
    weights.scales = matrix.scales(strip, chunk);
    return weights;
  }

  DEVICE void run() const {
    const Source& source = operands.source;
    const u32 strip = blockIdx.y * S::BLOCK_STRIPS + warp() / S::SEGMENTS;
    const bool live = S::STRIPS % S::BLOCK_STRIPS == 0 || strip < S::STRIPS;
    const u32 first = warp() % S::SEGMENTS * S::SEGMENT_CHUNKS;
    const u32 length = CHUNKS % S::SEGMENT_CHUNKS ? min(S::SEGMENT_CHUNKS, CHUNKS - first) : S::SEGMENT_CHUNKS;
    const u32 chunks = live ? length : 0;

    Group group = {blockIdx.z};
    if constexpr (Source::ROUTED) {
      await_earlier_kernels();
      if (group = source.group(); group.count == 0) return;
    }
    const Packed<S> matrix(operands.weights, group.matrix);
    Weights weights[S::DEPTH] = {};
    UNROLL for (u32 d = 0; d < S::DEPTH; d++) {
      if (d < chunks) weights[d] = fetch(matrix, strip, first + d);
    }
    if constexpr (!Source::ROUTED) {
      await_earlier_kernels();
      if (group = source.group(); group.count == 0) return;
    }

    auto* staged = reinterpret_cast<Element*>(shared + SUM_BYTES);
    source.stage(group, staged);
    // Columns of B past the group's end repeat its last item. Their sums are dropped.
    const Element* rows[OCTETS];
    Octet inputs[S::DEPTH][OCTETS] = {};
    UNROLL for (u32 j = 0; j < OCTETS; j++) {
      const u32 i = min(8 * j + lane() / 4, group.count - 1);
      rows[j] = source.row(group, i, staged) + 32 * first + lane() % 4 * 8;
      UNROLL for (u32 d = 0; d < S::DEPTH; d++) {
        if (d < chunks) inputs[d][j] = load<Octet>(rows[j] + 32 * d);
      }
    }

    StripSums sums[OCTETS] = {};
#pragma unroll 1
    for (u32 done = 0; done < chunks; done += S::DEPTH) {
      UNROLL for (u32 d = 0; d < S::DEPTH; d++) {
        if (done + d >= chunks) break;
        weights[d].multiply(inputs[d], sums);
        if (const u32 next = done + d + S::DEPTH; next < chunks) {
          weights[d] = fetch(matrix, strip, first + next);
          UNROLL for (u32 j = 0; j < OCTETS; j++) inputs[d][j] = load<Octet>(rows[j] + 32 * next);
        }
      }
    }

    if constexpr (S::SEGMENTS > 1) {
      add_segments(group, strip, live, sums);
    } else if (live) {
      operands.template finish<OCTETS>(group, 0, strip, sums);
    }
  }

  // The warps of a strip share out its octets of items, and each adds up the segments of its own.
  DEVICE void add_segments(Group group, u32 strip, bool live, const StripSums* sums) const {
    const auto slot = [](u32 owner, u32 j, u32 tile) {
      return shared + 16 * (((owner * OCTETS + j) * 2 + tile) * 32 + lane());
    };
    UNROLL for (u32 j = 0; j < OCTETS; j++) {
      UNROLL for (u32 tile = 0; tile < 2; tile++) {
        const float(&own)[4] = sums[j][tile];
        store(slot(warp(), j, tile), float4{own[0], own[1], own[2], own[3]});
      }
    }
    __syncthreads();
    const u32 segment = warp() % S::SEGMENTS;
    for (u32 j = segment; live && j < OCTETS && 8 * j < group.count; j += S::SEGMENTS) {
      StripSums total = {};
      UNROLL for (u32 other = 0; other < S::SEGMENTS; other++) {
        UNROLL for (u32 tile = 0; tile < 2; tile++) {
          const float4 part = load<float4>(slot(warp() - segment + other, j, tile));
          total[tile][0] += part.x, total[tile][1] += part.y;
          total[tile][2] += part.z, total[tile][3] += part.w;
        }
      }
      operands.template finish<1>(group, 8 * j, strip, &total);
    }
  }
};
