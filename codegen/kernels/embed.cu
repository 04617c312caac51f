// Starts the residual stream from each row's token. The table is packed like any matrix, so that a
// tied head can share it. Grid: (rows).
template <class S> struct Embed {
  const u32* count;
  const Row* rows;
  const u32* slots;
  const char* table;
  float* residual;  // [row][COLUMNS]

  DEVICE void run() const {
    await_earlier_kernels();
    if (blockIdx.x >= *count) return;
    u32 token = rows[blockIdx.x].token;
    if (token & CARRIED) token = slots[token - CARRIED];
    const Packed<S> matrix(table, 0);
    const u32 strip = token / 32, tile = token / 16 % 2, row = token % 2;
    // A thread takes the place of the lane that holds eight of the token's columns.
    for (u32 column = 8 * threadIdx.x; column < S::COLUMNS; column += 8 * S::THREADS) {
      const u32 chunk = column / 32, holder = token % 16 / 2 * 4 + column % 32 / 8;
      Chunk<S> own;
      UNROLL for (u32 v = 0; v < Chunk<S>::VECTORS; v++) {
        own.vectors[v] = load<uint4>(matrix.values(strip, chunk) + 512 * v + 16 * holder);
      }
      own.scales = matrix.scales(strip, chunk, holder);
      UNROLL for (u32 i = 0; i < 8; i++) {
        if (i / 4 != tile || i / 2 % 2 != row) continue;
        const Octet fragment = own.fragment(i / 4, i % 2);
        const float2 low = unpack(fragment.pairs[i / 2 % 2]), high = unpack(fragment.pairs[2 + i / 2 % 2]);
        const float scale = S::SCALE * (Chunk<S>::EXACT ? own.scales.of(i / 4, i / 2 % 2) : 1.0f);
        store(residual + u64(blockIdx.x) * S::COLUMNS + column + i % 2 * 4,
              float4{low.x * scale, low.y * scale, high.x * scale, high.y * scale});
      }
    }
  }
};
