// The deployment's precision, and tensor-core arithmetic at it. Kernels are written once, in terms
// of these types, so a deployment at f32 tests the very indexing that one at bf16 runs.
//
// In a warp's 16 x 8 product, lane `4 * g + t` holds
//   of A (16 x 16): pairs 0..3 at (row g, column 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8);
//   of B (16 x 8):  two pairs at rows 2t and 2t + 8 of column g;
//   of the sums:    (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack_bf16(u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

DEVICE void mma_bf16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if PRECISION_F32
using Element = float;
using Pair = float2;
#else
using Element = u16;
using Pair = u32;
#endif

// Eight elements: a lane's share of A, or of two steps of B.
struct alignas(16) Octet {
  Pair pairs[4];
};

// The elements in 16 bytes.
constexpr u32 VECTOR = 16 / sizeof(Element);

#if PRECISION_F32

DEVICE Pair pack(float low, float high) { return {low, high}; }
DEVICE float2 unpack(Pair pair) { return pair; }
DEVICE Element narrow(float value) { return value; }

// Removes the leading eight bits of both values and returns them. Three times leaves nothing.
DEVICE u32 peel(float2& values) {
  const u32 leading = pack_bf16(values.x, values.y);
  values = {values.x - unpack_bf16(leading).x, values.y - unpack_bf16(leading).y};
  return leading;
}

// Adds A times half `step` of B. An f32 is the sum of three bf16s, and of the nine products between
// them six matter. They are summed apart, smallest first, because tensor cores truncate.
DEVICE void mma(float (&sums)[4], Octet a, Octet b, u32 step) {
  u32 left[3][4], right[3][2];
  UNROLL for (u32 part = 0; part < 3; part++) {
    UNROLL for (u32 i = 0; i < 4; i++) left[part][i] = peel(a.pairs[i]);
    UNROLL for (u32 i = 0; i < 2; i++) right[part][i] = peel(b.pairs[2 * step + i]);
  }
  float product[4] = {};
  UNROLL for (int order = 2; order >= 0; order--) {
    UNROLL for (int part = 0; part <= order; part++) {
      mma_bf16(product, left[part], right[order - part][0], right[order - part][1]);
    }
  }
  UNROLL for (u32 i = 0; i < 4; i++) sums[i] += product[i];
}

// What `ldmatrix` does for bf16.
template <bool TRANSPOSE> DEVICE Octet load_matrices(const char* row) {
  const u32 offset = row - shared, g = lane() / 4, t = lane() % 4;
  const auto element = [&](u32 r, u32 column) {
    return load<float>(shared + __shfl_sync(ALL_LANES, offset, r) + 4 * column);
  };
  Octet result;
  UNROLL for (u32 i = 0; i < 4; i++) {
    result.pairs[i] = TRANSPOSE ? pack(element(8 * i + 2 * t, g), element(8 * i + 2 * t + 1, g))
                                : load<Pair>(shared + __shfl_sync(ALL_LANES, offset, 8 * i + g) + 8 * t);
  }
  return result;
}

#else

DEVICE Pair pack(float low, float high) { return pack_bf16(low, high); }
DEVICE float2 unpack(Pair pair) { return unpack_bf16(pair); }
DEVICE Element narrow(float value) { return Element(pack_bf16(value, 0.0f)); }

// Adds A times half `step` of B.
DEVICE void mma(float (&sums)[4], Octet a, Octet b, u32 step) {
  mma_bf16(sums, a.pairs, b.pairs[2 * step], b.pairs[2 * step + 1]);
}

// Loads four 8 x 8 matrices from shared memory. Lane `8 * i + r` names row r of matrix i, and lane
// `4 * g + t` gets each matrix's pair at (g, 2t).
template <bool TRANSPOSE> DEVICE Octet load_matrices(const char* row) {
  Octet m;
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

#endif

// Four consecutive elements.
struct alignas(2 * sizeof(Pair)) Quartet {
  Pair low, high;
};

DEVICE Quartet pack(float4 values) { return {pack(values.x, values.y), pack(values.z, values.w)}; }
