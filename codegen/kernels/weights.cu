// Packed matrices.
//
//   values: [strip][chunk][tile][vector][lane] 16 bytes    strip: 32 rows; chunk: 32 columns
//   scales: [strip][columns / SCALE_COLUMNS], after all the values, each of them
//           [g][tile][row of the two] ROW_SCALE_BYTES, or else [tile] f32
//
// Lane `4 * g + t` has columns 8t..8t+8 of the tile's rows 2g and 2g + 1, which play the parts of
// A's rows g and g + 8. The two rows alternate by pairs (fp8: by bytes), which makes two fragments
// of A. The same lane's B for both is then eight consecutive elements of an input row. So both
// operands arrive as 16-byte loads, and a warp's load of weights is 512 consecutive bytes.
//
// Of nibbles, a lane has one vector for both tiles, in which each word is a fragment. Pair p of a
// fragment is nibble p of either half of its word.

enum class Code { Plain, E4m3, I8, I4, E2m1 };

// Loads weights that this block will not read again. It is not `.nc`, because the assembler moves
// such loads after `await_earlier_kernels`, and then nothing overlaps the kernel before.
DEVICE uint4 load_once(const char* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(__cvta_generic_to_global(from)));
  return v;
}

// The e4m3 values in bytes 1 and 3, times `scale`, which the loader keeps below 128. Their bits
// move into a bf16's fields, which leaves them 2^120 too small, subnormals included.
DEVICE Pair widen_fp8(u32 word, float scale) {
  const u32 tiny = (word & 0x80008000u) | (word >> 4 & 0x07f007f0u);
  scale *= 0x1p120f;
#if PRECISION_F32
  return {unpack_bf16(tiny).x * scale, unpack_bf16(tiny).y * scale};
#else
  // The scale is the sum of two bf16s, so the product is in effect rounded once.
  const u32 leading = pack_bf16(scale, scale);
  const float rest = scale - unpack_bf16(leading).x;
  u32 product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(tiny), "r"(pack_bf16(rest, rest)), "r"(0));
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(product) : "r"(tiny), "r"(leading));
  return product;
#endif
}

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The codes at the bottom of either half of `word`, less `zero` and exactly. An integer below 128
// becomes the fraction of a bf16 of 128, which is then taken away.
template <Code CODE> DEVICE Pair widen_exactly(u32 word, u32 zero) {
  constexpr u32 BOTH = 0x00010001u, ONE = 0x3f80 * BOTH, HIGH = 0x4300 * BOTH, LOW = 0xc300 * BOTH;
  u32 pair;
  if constexpr (CODE == Code::I4) {
    pair = fma_pairs(word & 15 * BOTH | HIGH, ONE, zero * BOTH | LOW);
  } else if constexpr (CODE == Code::I8) {
    pair = fma_pairs(word & 127 * BOTH | HIGH, ONE, word & 128 * BOTH | LOW);
  } else {
    // The bits move into a bf16's fields, which leaves them 2^126 too small.
    pair = fma_pairs((word & 7 * BOTH) << 6 | (word & 8 * BOTH) << 12, 0x7e80 * BOTH, 0);
  }
#if PRECISION_F32
  return unpack_bf16(pair);
#else
  return pair;
#endif
}

// The scales of a lane's four rows, as they lie in memory.
template <class S> struct Scales {
  static constexpr u32 WORDS = S::ROW_SCALE_BYTES ? S::ROW_SCALE_BYTES : 2;

  u32 words[WORDS];

  DEVICE float of(u32 tile, u32 row) const {
    if constexpr (S::ROW_SCALE_BYTES == 0) return __uint_as_float(words[tile]);
    else if constexpr (WORDS == 1) return __uint_as_float((words[0] >> 8 * (2 * tile + row) & 255) << 23);
    else if constexpr (WORDS == 2) return row ? unpack_bf16(words[tile]).y : unpack_bf16(words[tile]).x;
    else return __uint_as_float(words[2 * tile + row] & (S::ZEROS ? ~15u : ~0u));
  }

  DEVICE u32 zero(u32 tile, u32 row) const {
    if constexpr (S::ZEROS) return words[2 * tile + row] & 15;
    else return 8;
  }
};

// A lane's share of a chunk.
template <class S> struct Chunk {
  static constexpr bool NIBBLES = S::CODE == Code::I4 || S::CODE == Code::E2m1;
  // Its fragments are codes, and the scales multiply their sums.
  static constexpr bool EXACT = NIBBLES || S::CODE == Code::I8;
  static constexpr u32 VECTORS = NIBBLES ? 1 : S::CODE == Code::Plain ? 2 * sizeof(Element) : 2;
  static constexpr u32 BYTES = 512 * VECTORS;

  uint4 vectors[VECTORS];
  Scales<S> scales;

  DEVICE u32 word(u32 index) const {
    const uint4 v = vectors[index / 4];
    return index % 4 == 0 ? v.x : index % 4 == 1 ? v.y : index % 4 == 2 ? v.z : v.w;
  }

  DEVICE Octet fragment(u32 tile, u32 step) const {
    Octet result;
    if constexpr (S::CODE == Code::Plain) {
      memcpy(&result, &vectors[(2 * tile + step) * VECTORS / 4], sizeof(Octet));
    } else {
      UNROLL for (u32 p = 0; p < 4; p++) {
        const u32 row = p % 2, codes = word(NIBBLES ? 2 * tile + step : 4 * tile + 2 * step + p / 2);
        if constexpr (EXACT) {
          result.pairs[p] = widen_exactly<S::CODE>(codes >> (NIBBLES ? 4 * p : 8 * row), scales.zero(tile, row));
        } else {
          result.pairs[p] = widen_fp8(row ? codes : codes << 8, scales.of(tile, row));
        }
      }
    }
    return result;
  }

  // Adds its products with N octets of items. Every matmul sums a chunk in this one way.
  template <u32 N> DEVICE void multiply(const Octet (&inputs)[N], float (&sums)[N][2][4]) const {
    if constexpr (EXACT) {
      const Octet codes[2][2] = {{fragment(0, 0), fragment(0, 1)}, {fragment(1, 0), fragment(1, 1)}};
      UNROLL for (u32 j = 0; j < N; j++) {
        UNROLL for (u32 tile = 0; tile < 2; tile++) {
          float own[4] = {};
          UNROLL for (u32 step = 0; step < 2; step++) mma(own, codes[tile][step], inputs[j], step);
          UNROLL for (u32 i = 0; i < 4; i++) sums[j][tile][i] = fmaf(own[i], scales.of(tile, i / 2), sums[j][tile][i]);
        }
      }
    } else {
      UNROLL for (u32 step = 0; step < 2; step++) {
        UNROLL for (u32 tile = 0; tile < 2; tile++) {
          const Octet weights = fragment(tile, step);
          UNROLL for (u32 j = 0; j < N; j++) mma(sums[j][tile], weights, inputs[j], step);
        }
      }
    }
  }
};

// One packed matrix.
template <class S> struct Packed {
  static constexpr u32 CHUNKS = S::COLUMNS / 32;
  static constexpr u64 STRIP_BYTES = u64(CHUNKS) * Chunk<S>::BYTES;
  static constexpr u32 SCALES = (S::COLUMNS + S::SCALE_COLUMNS - 1) / S::SCALE_COLUMNS;

  const char* start;

  DEVICE Packed(const char* weights, u32 matrix) : start(weights + matrix * u64(S::MATRIX_BYTES)) {}

  DEVICE const char* values(u32 strip, u32 chunk) const {
    return start + strip * STRIP_BYTES + chunk * Chunk<S>::BYTES;
  }

  // Those of lane `holder`.
  DEVICE Scales<S> scales(u32 strip, u32 chunk, u32 holder = lane()) const {
    constexpr u32 WORDS = Scales<S>::WORDS;
    const char* all = start + S::STRIPS * STRIP_BYTES;
    u32 index = strip * SCALES + (SCALES > 1 ? chunk / (S::SCALE_COLUMNS / 32) : 0);
    if constexpr (S::ROW_SCALE_BYTES != 0) index = 8 * index + holder / 4;
    if constexpr (S::CODE == Code::Plain) {
      return {};
    } else if constexpr (WORDS == 1) {
      return {{__ldg(reinterpret_cast<const u32*>(all) + index)}};
    } else if constexpr (WORDS == 2) {
      const uint2 v = __ldg(reinterpret_cast<const uint2*>(all) + index);
      return {{v.x, v.y}};
    } else {
      const uint4 v = __ldg(reinterpret_cast<const uint4*>(all) + index);
      return {{v.x, v.y, v.z, v.w}};
    }
  }
};
