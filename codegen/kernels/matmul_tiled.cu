// The matmul for many items, whose time is that of the tensor cores. Both operands pass through a
// ring of STAGES stages in shared memory. A warp takes WARP_STRIPS strips by 64 items.
//
//   a stage: STAGE_CHUNKS slots, each [strip] a chunk of weights as packed, and then [item][32]
//
// Every read of a slot is 16 bytes a lane, at consecutive addresses, so no banks conflict.
// Grid: (groups of BLOCK_ITEMS, strips / BLOCK_STRIPS, matrices): blocks that share weights run
// together.
template <class S, class Source, class Epilogue> struct TiledMatmul {
  using Weights = Chunk<S>;
  static constexpr u32 CHUNKS = Packed<S>::CHUNKS;
  static constexpr u32 ITEM_WARPS = S::BLOCK_ITEMS / 64;
  static constexpr u32 COPY_BYTES = 16 * S::THREADS;
  static constexpr u32 WEIGHT_BYTES = S::BLOCK_STRIPS * Weights::BYTES;
  static constexpr u32 WEIGHT_COPIES = (WEIGHT_BYTES + COPY_BYTES - 1) / COPY_BYTES;
  static constexpr u32 SLOT_BYTES = WEIGHT_BYTES + S::BLOCK_ITEMS * 32 * sizeof(Element);
  static constexpr u32 SLOTS = S::STAGES * S::STAGE_CHUNKS, AHEAD = SLOTS - S::STAGE_CHUNKS;
  static constexpr u32 SHARED_BYTES = SLOTS * SLOT_BYTES;
  static_assert(S::THREADS == 256 && sizeof(Element) == 2, "four threads copy each of 64 items");
  static_assert(S::BLOCK_STRIPS * ITEM_WARPS == 8 * S::WARP_STRIPS, "eight warps cover the block");
  static_assert(S::SEGMENT_CHUNKS % S::STAGE_CHUNKS == 0, "a segment is whole stages");

  Operands<S, Source, Epilogue> operands;

  // Strips past the matrix's end repeat its last, as items do the group's. Their sums are dropped.
  static DEVICE u32 clamped(u32 strip) {
    return S::STRIPS % S::BLOCK_STRIPS == 0 ? strip : min(strip, S::STRIPS - 1);
  }

  // Where a thread's share of the first chunk comes from.
  struct Copier {
    const char* weights[WEIGHT_COPIES];
    const Element* inputs[ITEM_WARPS];

    // It has no divergent branch, even past the last chunk, so its copies can issue between the products.
    DEVICE void fill(u32 slot, u32 chunk) const {
      const bool present = chunk < CHUNKS;
      chunk = min(chunk, CHUNKS - 1);
      char* to = shared + slot * SLOT_BYTES + 16 * threadIdx.x;
      UNROLL for (u32 i = 0; i < WEIGHT_COPIES; i++) {
        if (WEIGHT_BYTES < COPY_BYTES && 16 * threadIdx.x >= WEIGHT_BYTES) break;
        copy_async(to + i * COPY_BYTES, weights[i] + chunk * Weights::BYTES, present);
      }
      UNROLL for (u32 i = 0; i < ITEM_WARPS; i++) {
        copy_async(to + WEIGHT_BYTES + i * COPY_BYTES, inputs[i] + 32 * chunk, present);
      }
    }
  };

  DEVICE Copier copier(Packed<S> matrix, Group group) const {
    Copier result;
    UNROLL for (u32 i = 0; i < WEIGHT_COPIES; i++) {
      const u32 strip = i * (COPY_BYTES / Weights::BYTES) + 16 * threadIdx.x / Weights::BYTES;
      const char* start = matrix.values(clamped(blockIdx.y * S::BLOCK_STRIPS + strip), 0);
      result.weights[i] = start + 16 * threadIdx.x % Weights::BYTES;
    }
    UNROLL for (u32 i = 0; i < ITEM_WARPS; i++) {
      const u32 index = min(64 * i + threadIdx.x / 4, group.count - 1);
      result.inputs[i] = operands.source.row(group, index, nullptr) + threadIdx.x % 4 * 8;
    }
    return result;
  }

  // A warp's operands for one chunk.
  struct Fragments {
    Weights weights[S::WARP_STRIPS];
    Octet inputs[8];

    // `strip` and `item` are the warp's first, within the block.
    DEVICE Fragments(u32 slot, u32 strip, u32 item, const Scales<S> (&scales)[S::WARP_STRIPS]) {
      const char* own = shared + slot * SLOT_BYTES + 16 * lane();
      UNROLL for (u32 s = 0; s < S::WARP_STRIPS; s++) {
        weights[s].scales = scales[s];
        UNROLL for (u32 v = 0; v < Weights::VECTORS; v++) {
          weights[s].vectors[v] = load<uint4>(own + (strip + s) * Weights::BYTES + 512 * v);
        }
      }
      UNROLL for (u32 j = 0; j < 8; j++) inputs[j] = load<Octet>(own + WEIGHT_BYTES + 64 * (item + 8 * j));
    }

    DEVICE void add_to(StripSums (&sums)[S::WARP_STRIPS][8]) const {
      UNROLL for (u32 s = 0; s < S::WARP_STRIPS; s++) weights[s].multiply(inputs, sums[s]);
    }
  };

  DEVICE void run() const {
    await_earlier_kernels();
    const Group group = operands.source.group();
    if (group.count == 0) return;
    const Packed<S> matrix(operands.weights, group.matrix);
    const Copier copies = copier(matrix, group);
    UNROLL for (u32 chunk = 0; chunk < AHEAD; chunk++) {
      if (chunk < CHUNKS) copies.fill(chunk, chunk);
      if ((chunk + 1) % S::STAGE_CHUNKS == 0) commit_copies();
    }

    // Consecutive warps differ in strip, so a half-empty block still uses all four tensor cores.
    constexpr u32 STRIP_WARPS = 8 / ITEM_WARPS;
    const u32 own = warp() % STRIP_WARPS * S::WARP_STRIPS, item = warp() / STRIP_WARPS * 64;
    const u32 strip = blockIdx.y * S::BLOCK_STRIPS + own;
    const bool live = strip < S::STRIPS && item < group.count;
    StripSums sums[S::WARP_STRIPS][8] = {}, totals[S::WARP_STRIPS][8] = {};
    u32 reading = 0, filling = AHEAD;
    // Scales come straight from global memory, a chunk ahead.
    Scales<S> scales[S::WARP_STRIPS];
    const auto fetch_scales = [&](u32 chunk) {
      UNROLL for (u32 s = 0; s < S::WARP_STRIPS; s++) scales[s] = matrix.scales(clamped(strip + s), min(chunk, CHUNKS - 1));
    };
    fetch_scales(0);
#pragma unroll 1
    for (u32 first = 0; first < CHUNKS; first += S::STAGE_CHUNKS) {
      const auto refill = [&](u32 c) {
        if (CHUNKS > AHEAD) copies.fill(filling + c, first + AHEAD + c);
      };
      // After the barrier this stage has arrived, and every warp has left the one before it.
      await_copies<S::STAGES - 2>();
      __syncthreads();
      if (live) {
        // Unrolled, the sums that wait for their scales would spill.
#pragma unroll(Weights::EXACT ? 1 : S::STAGE_CHUNKS)
        for (u32 c = 0; c < S::STAGE_CHUNKS; c++) {
          if (CHUNKS % S::STAGE_CHUNKS != 0 && first + c >= CHUNKS) break;
          const Fragments fragments(reading + c, own, item, scales);
          fetch_scales(first + c + 1);
          refill(c);
          fragments.add_to(sums);
        }
      } else {
        UNROLL for (u32 c = 0; c < S::STAGE_CHUNKS; c++) refill(c);
      }
      commit_copies();
      filling = reading;
      reading = reading == AHEAD ? 0 : reading + S::STAGE_CHUNKS;

      const u32 done = first + S::STAGE_CHUNKS;
      if (S::SEGMENTS > 1 && live && (done % S::SEGMENT_CHUNKS == 0 || done >= CHUNKS)) {
        UNROLL for (u32 i = 0; i < 64 * S::WARP_STRIPS; i++) {
          float& sum = sums[i / 64][i / 8 % 8][i / 4 % 2][i % 4];
          totals[i / 64][i / 8 % 8][i / 4 % 2][i % 4] += sum;
          sum = 0;
        }
      }
    }
    await_copies<0>();

    UNROLL for (u32 s = 0; s < S::WARP_STRIPS; s++) {
      UNROLL for (u32 j = 0; j < 8; j += 4) {
        if (strip + s >= S::STRIPS || item + 8 * j >= group.count) continue;
        const StripSums* done = S::SEGMENTS > 1 ? &totals[s][j] : &sums[s][j];
        operands.template finish<4>(group, item + 8 * j, strip + s, done);
      }
    }
  }
};
