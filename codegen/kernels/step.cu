// The KV cache. The records of a step are declared by the program's `wire` module.

// The earliest row that the one at `position` reads, in a store that keeps the last WINDOW, or all.
template <u32 WINDOW> DEVICE u32 first_row(u32 position) {
  return WINDOW ? position + 1 - min(position + 1, WINDOW) : 0;
}

// One layer's part of the pool.
template <u32 ROW_WIDTH> struct Cache {
  Element* rows;  // [page][PAGE][ROW_WIDTH]
  Stamp* stamps;  // [page][its group's layers], from this layer's
  u64 layers;
  u32* bad;  // [span]: a stamp did not match, so the span's pages are neither read nor written

  DEVICE Element* row(u32 page, u32 position) const {
    return rows + (u64(page) * PAGE + position % PAGE) * ROW_WIDTH;
  }

  DEVICE Stamp& stamp(u32 page) const { return stamps[page * layers]; }

  // Called once for each row written.
  DEVICE void record(u32 page, u32 position) const {
    atomicMax(&stamp(page).rows, position % PAGE + 1);
  }
};
