// The records of a step, as the host writes them, and the KV cache.

struct alignas(8) PageRef {
  u32 id, generation;
};

// What a page holds for one layer.
struct alignas(8) Stamp {
  u32 generation, rows;
};

// One sequence's rows. Its pages, from position zero, start at `pages` in the step's list.
struct Span {
  u32 position, pages, page_count;
};

// With this bit set, a row's token is the number of the slot that holds it.
constexpr u32 CARRIED = 1u << 31;

struct alignas(16) Row {
  u32 token, span, position, page;
};

// Attention for `rows` consecutive rows of a span: over all their keys, or over one segment.
struct alignas(8) Work {
  u32 span, pages, row, rows, position, segment;
};

enum Pick : u32 { GIVEN, GREEDY, DRAW };

struct alignas(16) Sample {
  u32 row, slot;
  Pick pick;
  u32 token_or_top_k;
  float temperature, top_p, min_p;
  u32 uniform;
  u32 adjustments, adjustments_end;
  u32 mask, logprobs;  // or NONE
};

// One layer's part of the pool.
template <u32 ROW_WIDTH> struct Cache {
  Element* rows;  // [page][PAGE][ROW_WIDTH]
  Stamp* stamps;  // [page][layers], from this layer's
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
