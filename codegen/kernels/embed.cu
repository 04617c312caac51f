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
    constexpr u32 BYTES = Chunk<false>::BYTES;
    const char* tile = table + u64(token / 32) * (S::COLUMNS / 32) * BYTES + token / 16 % 2 * BYTES / 2;
    for (u32 column = 2 * threadIdx.x; column < S::COLUMNS; column += 2 * S::THREADS) {
      const u32 holder = token % 16 / 2 * 4 + column % 32 / 8;
      const u32 within = (column % 8 + token % 2) * sizeof(Pair);
      const u32 at = column / 32 * BYTES + within / 16 * 512 + holder * 16 + within % 16;
      const float2 two = unpack(load<Pair>(tile + at));
      store(residual + u64(blockIdx.x) * S::COLUMNS + column, float2{two.x * S::SCALE, two.y * S::SCALE});
    }
  }
};
