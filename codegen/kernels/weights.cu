// Packed matrices.
//
//   values: [strip][chunk][tile][vector][lane] 16 bytes    strip: 32 rows; chunk: 32 columns
//   scales: [strip][columns / SCALE_COLUMNS][tile] f32     fp8 only, after all the values
//
// Lane `4 * g + t` has columns 8t..8t+8 of the tile's rows 2g and 2g + 1, which play the parts of
// A's rows g and g + 8. The two rows alternate by pairs (fp8: by bytes), which makes two fragments
// of A. The same lane's B for both is then eight consecutive elements of an input row. So both
// operands arrive as 16-byte loads, and a warp's load of weights is 512 consecutive bytes.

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

// A lane's share of a chunk.
template <bool FP8> struct Chunk {
  static constexpr u32 VECTORS = FP8 ? 2 : 2 * sizeof(Element);
  static constexpr u32 BYTES = 512 * VECTORS;

  uint4 vectors[VECTORS];
  float2 scales;

  DEVICE Octet fragment(u32 tile, u32 step) const {
    if constexpr (FP8) {
      const uint4 v = vectors[tile];
      const u32 first = step ? v.z : v.x, second = step ? v.w : v.y;
      const float scale = tile ? scales.y : scales.x;
      return {{widen_fp8(first << 8, scale), widen_fp8(first, scale),
               widen_fp8(second << 8, scale), widen_fp8(second, scale)}};
    } else {
      Octet result;
      memcpy(&result, &vectors[(2 * tile + step) * VECTORS / 4], sizeof(Octet));
      return result;
    }
  }
};

// One packed matrix.
template <class S> struct Packed {
  static constexpr u32 CHUNKS = S::COLUMNS / 32;
  static constexpr u64 STRIP_BYTES = u64(CHUNKS) * Chunk<S::FP8>::BYTES;
  static constexpr u32 SCALES = (S::COLUMNS + S::SCALE_COLUMNS - 1) / S::SCALE_COLUMNS;

  const char* start;

  DEVICE Packed(const char* weights, u32 matrix) : start(weights + matrix * u64(S::MATRIX_BYTES)) {}

  DEVICE const char* values(u32 strip, u32 chunk) const {
    return start + strip * STRIP_BYTES + chunk * Chunk<S::FP8>::BYTES;
  }

  DEVICE float2 scales(u32 strip, u32 chunk) const {
    if constexpr (!S::FP8) return {};
    const auto* all = reinterpret_cast<const float2*>(start + S::STRIPS * STRIP_BYTES);
    return __ldg(all + strip * SCALES + chunk / (S::SCALE_COLUMNS / 32));
  }
};
