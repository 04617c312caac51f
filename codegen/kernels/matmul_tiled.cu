// The matmul for many items, whose time is that of the tensor cores. Both operands pass through a
// ring of STAGES stages in shared memory. A warp takes WARP_STRIPS strips by 64 items.
//
//   a stage: [strip][STAGE_CHUNKS] chunks of weights, as packed; then [STAGE_CHUNKS][item][32]
//
// Every read of a stage is 16 bytes a lane, at consecutive addresses, so no banks conflict.
// Grid: (groups of BLOCK_ITEMS, strips / BLOCK_STRIPS, matrices): blocks that share weights run
// together.
template <class S, class Source, class Epilogue> struct TiledMatmul {
  using Weights = Chunk<S::FP8>;
  static constexpr u32 CHUNKS = Packed<S>::CHUNKS;
  static constexpr u32 STEPS = (CHUNKS + S::STAGE_CHUNKS - 1) / S::STAGE_CHUNKS;
  static constexpr u32 ITEM_WARPS = S::BLOCK_ITEMS / 64;
  static constexpr u32 STRIP_BYTES = S::STAGE_CHUNKS * Weights::BYTES;
  static constexpr u32 WEIGHT_BYTES = S::BLOCK_STRIPS * STRIP_BYTES;
  static constexpr u32 INPUT_BYTES = S::BLOCK_ITEMS * 32 * sizeof(Element);  // of one chunk
  static constexpr u32 STAGE_BYTES = WEIGHT_BYTES + S::STAGE_CHUNKS * INPUT_BYTES;
  static constexpr u32 SHARED_BYTES = S::STAGES * STAGE_BYTES;
  static_assert(S::THREADS == 256 && sizeof(Element) == 2, "four threads copy each of 64 items");
  static_assert(S::BLOCK_STRIPS * ITEM_WARPS == 8 * S::WARP_STRIPS, "eight warps cover the block");
  static_assert(S::SEGMENT_CHUNKS % S::STAGE_CHUNKS == 0, "a segment is whole stages");

  Operands<S, Source, Epilogue> operands;

  static DEVICE bool has_chunk(u32 chunk) { return CHUNKS % S::STAGE_CHUNKS == 0 || chunk < CHUNKS; }

  // Strips past the matrix's end repeat its last, as items do the group's. Their sums are dropped.
  static DEVICE u32 clamped(u32 strip) {
    return S::STRIPS % S::BLOCK_STRIPS == 0 ? strip : min(strip, S::STRIPS - 1);
  }

  static DEVICE void fill(Packed<S> matrix, const Element* const (&rows)[ITEM_WARPS], u32 step) {
    char* stage = shared + step % S::STAGES * STAGE_BYTES;
    const u32 first = step * S::STAGE_CHUNKS;
    UNROLL for (u32 start = 0; start < WEIGHT_BYTES; start += 16 * S::THREADS) {
      const u32 at = start + 16 * threadIdx.x, within = at % STRIP_BYTES;
      const u32 strip = clamped(blockIdx.y * S::BLOCK_STRIPS + at / STRIP_BYTES);
      if (has_chunk(first + within / Weights::BYTES)) {
        copy_async(stage + at, matrix.values(strip, first) + within, true);
      }
    }
    UNROLL for (u32 c = 0; c < S::STAGE_CHUNKS; c++) {
      UNROLL for (u32 i = 0; i < ITEM_WARPS; i++) {
        char* to = stage + WEIGHT_BYTES + c * INPUT_BYTES + 16 * (i * S::THREADS + threadIdx.x);
        if (has_chunk(first + c)) copy_async(to, rows[i] + 32 * (first + c), true);
      }
    }
  }

  // Adds chunk `c` of a stage. `strip` and `item` are the warp's first, within the block.
  static DEVICE void multiply(StripSums (&sums)[S::WARP_STRIPS][8], const char* stage, u32 c,
                              u32 strip, u32 item, const float2 (&scales)[S::WARP_STRIPS]) {
    Octet inputs[8];
    UNROLL for (u32 j = 0; j < 8; j++) {
      inputs[j] = load<Octet>(stage + WEIGHT_BYTES + c * INPUT_BYTES + 64 * (item + 8 * j) + 16 * lane());
    }
    UNROLL for (u32 s = 0; s < S::WARP_STRIPS; s++) {
      Weights weights;
      weights.scales = scales[s];
      UNROLL for (u32 v = 0; v < Weights::VECTORS; v++) {
        const u32 at = (strip + s) * STRIP_BYTES + c * Weights::BYTES + 512 * v + 16 * lane();
        weights.vectors[v] = load<uint4>(stage + at);
      }
      UNROLL for (u32 step = 0; step < 2; step++) {
        UNROLL for (u32 tile = 0; tile < 2; tile++) {
          const Octet fragment = weights.fragment(tile, step);
          UNROLL for (u32 j = 0; j < 8; j++) mma(sums[s][j][tile], fragment, inputs[j], step);
        }
      }
    }
  }

  DEVICE void run() const {
    await_earlier_kernels();
    const Group group = operands.source.group();
    if (group.count == 0) return;
    const Packed<S> matrix(operands.weights, group.matrix);
    const Element* rows[ITEM_WARPS];
    UNROLL for (u32 i = 0; i < ITEM_WARPS; i++) {
      const u32 index = min(64 * i + threadIdx.x / 4, group.count - 1);
      rows[i] = operands.source.row(group, index, nullptr) + threadIdx.x % 4 * 8;
    }
    UNROLL for (u32 step = 0; step < S::STAGES - 1; step++) {
      if (step < STEPS) fill(matrix, rows, step);
      commit_copies();
    }

    // Consecutive warps differ in strip, so a half-empty block still uses all four tensor cores.
    constexpr u32 STRIP_WARPS = 8 / ITEM_WARPS;
    const u32 own = warp() % STRIP_WARPS * S::WARP_STRIPS, item = warp() / STRIP_WARPS * 64;
    const u32 strip = blockIdx.y * S::BLOCK_STRIPS + own;
    const bool live = strip < S::STRIPS && item < group.count;
    StripSums sums[S::WARP_STRIPS][8] = {}, totals[S::WARP_STRIPS][8] = {};
#pragma unroll 1
    for (u32 step = 0; step < STEPS; step++) {
      const u32 first = step * S::STAGE_CHUNKS;
      float2 scales[S::STAGE_CHUNKS][S::WARP_STRIPS];
      UNROLL for (u32 c = 0; c < S::STAGE_CHUNKS; c++) {
        const u32 chunk = S::SCALE_COLUMNS == 32 ? min(first + c, CHUNKS - 1) : first;
        UNROLL for (u32 s = 0; s < S::WARP_STRIPS; s++) scales[c][s] = matrix.scales(clamped(strip + s), chunk);
      }
      // After the barrier this stage has arrived, and every warp has left the one before it.
      await_copies<S::STAGES - 2>();
      __syncthreads();
      if (step + S::STAGES - 1 < STEPS) fill(matrix, rows, step + S::STAGES - 1);
      commit_copies();
      if (!live) continue;
      const char* stage = shared + step % S::STAGES * STAGE_BYTES;
      UNROLL for (u32 c = 0; c < S::STAGE_CHUNKS; c++) {
        if (has_chunk(first + c)) multiply(sums, stage, c, own, item, scales[c]);
      }
      if (S::SEGMENTS > 1 && ((first + S::STAGE_CHUNKS) % S::SEGMENT_CHUNKS == 0 || step + 1 == STEPS)) {
        UNROLL for (u32 i = 0; i < 64 * S::WARP_STRIPS; i++) {
          float& sum = sums[i / 64][i / 8 % 8][i / 4 % 2][i % 4];
          totals[i / 64][i / 8 % 8][i / 4 % 2][i % 4] += sum;
          sum = 0;
        }
      }
    }

    UNROLL for (u32 s = 0; s < S::WARP_STRIPS; s++) {
      UNROLL for (u32 j = 0; j < 8; j += 4) {
        if (strip + s >= S::STRIPS || item + 8 * j >= group.count) continue;
        const StripSums* done = S::SEGMENTS > 1 ? &totals[s][j] : &sums[s][j];
        operands.template finish<4>(group, item + 8 * j, strip + s, done);
      }
    }
  }
};
