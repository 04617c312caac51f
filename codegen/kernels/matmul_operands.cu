// Where a matmul's inputs come from, and what becomes of its sums.
//
// An *item* is one input row and its outputs: a row of the step, a sample, or one of a row's
// choices of expert. Weights are the tensor cores' A and items are B's columns, so one item costs
// an eighth of an instruction's width rather than a sixteenth.
//
// The order of a sum is the same in every kernel. The columns are cut into SEGMENTS. Each is summed
// from zero, one instruction after another, and the segments are then added in ascending order.

// A block's items, which all meet one matrix.
struct Group {
  u32 matrix, first, count;
};

// Consecutive items, from a grid of (groups, strips, matrices).
template <class S> DEVICE Group consecutive(u32 items) {
  const u32 first = blockIdx.x * S::BLOCK_ITEMS;
  return {blockIdx.z, first, min(items - min(items, first), S::BLOCK_ITEMS)};
}

// A source that is at the precision already. Matrix m reads the m-th run of COLUMNS in a row.
template <class S> struct Rows {
  static constexpr bool ROUTED = false;
  static constexpr u32 STAGED_BYTES = 0;

  const u32* count;
  const Element* input;  // [item][IN_STRIDE]

  DEVICE Group group() const { return consecutive<S>(*count); }
  DEVICE void stage(Group, Element*) const {}
  DEVICE u32 item(Group group, u32 i) const { return group.first + i; }
  DEVICE const Element* row(Group group, u32 i, const Element*) const {
    return input + u64(item(group, i)) * S::IN_STRIDE + group.matrix * S::COLUMNS;
  }
};

// A source of up to FUSED_ROWS f32 rows, which the block normalises into shared memory.
template <class S> struct Normalising {
  static constexpr bool ROUTED = false;
  static constexpr u32 STAGED_BYTES = S::FUSED_ROWS * S::COLUMNS * sizeof(Element);

  Norm<S> norm;

  DEVICE Group group() const { return {0, 0, min(*norm.count, S::FUSED_ROWS)}; }
  DEVICE void stage(Group group, Element* staged) const {
    for (u32 i = 0; i < group.count; i++) norm.apply(i, staged + i * S::COLUMNS);
  }
  DEVICE u32 item(Group, u32 i) const { return i; }
  DEVICE const Element* row(Group, u32 i, const Element* staged) const { return staged + i * S::COLUMNS; }
};

// A source whose items are grouped by expert. SHARING consecutive items have one input row.
template <class S> struct Routed {
  static constexpr bool ROUTED = true;
  static constexpr u32 STAGED_BYTES = 0;

  const u32* count;
  const Group* groups;
  const u32* items;
  const Element* input;  // [item / SHARING][IN_STRIDE]

  DEVICE Group group() const { return blockIdx.x < *count ? groups[blockIdx.x] : Group{}; }
  DEVICE void stage(Group, Element*) const {}
  DEVICE u32 item(Group group, u32 i) const { return items[group.first + i]; }
  DEVICE const Element* row(Group group, u32 i, const Element*) const {
    return input + u64(item(group, i) / S::SHARING) * S::IN_STRIDE;
  }
};

// An epilogue gets four sums of an item at a time: x and y of packed rows `column` and the next,
// z and w of those 16 further on. It loads what it needs in `fetch`, apart from `finish`, because
// a load cannot start before an earlier store that might alias it.
struct FetchesNothing {
  struct Fetched {};
  DEVICE Fetched fetch(u32, u32) const { return {}; }
};

template <class S> struct Store : FetchesNothing {
  float* out;  // [item][OUT_STRIDE]

  DEVICE void finish(Fetched, u32 item, u32 column, float4 sums) const {
    float* at = out + u64(item) * S::OUT_STRIDE + column;
    store(at, float2{sums.x, sums.y});
    store(at + 16, float2{sums.z, sums.w});
  }
};

template <class S> struct Capped : FetchesNothing {
  float* out;  // [item][OUT_STRIDE]

  DEVICE void finish(Fetched, u32 item, u32 column, float4 sums) const {
    const float4 four = {capped<S>(sums.x), capped<S>(sums.y), capped<S>(sums.z), capped<S>(sums.w)};
    Store<S>{{}, out}.finish({}, item, column, four);
  }
};

template <class S> struct Add {
  using Fetched = float4;

  float* out;  // [item][OUT_STRIDE]

  DEVICE Fetched fetch(u32 item, u32 column) const {
    const float* at = out + u64(item) * S::OUT_STRIDE + column;
    const float2 low = load<float2>(at), high = load<float2>(at + 16);
    return {low.x, low.y, high.x, high.y};
  }

  DEVICE void finish(Fetched old, u32 item, u32 column, float4 sums) const {
    const float4 total = {old.x + sums.x, old.y + sums.y, old.z + sums.z, old.w + sums.w};
    Store<S>{{}, out}.finish({}, item, column, total);
  }
};

// Rounds to the precision.
template <class S> struct Narrow : FetchesNothing {
  Element* out;  // [item][OUT_STRIDE], of which matrix m has the m-th run of OUT_WIDTH

  DEVICE void finish(Fetched, u32 item, u32 column, float4 sums) const {
    Element* at = out + u64(item) * S::OUT_STRIDE + blockIdx.z * S::OUT_WIDTH + column;
    store(at, pack(sums.x, sums.y));
    store(at + 16, pack(sums.z, sums.w));
  }
};

// A strip is 16 rows of gate and the same 16 of up.
template <class S> struct Gate : FetchesNothing {
  Element* out;  // [item][OUT_STRIDE]

  DEVICE void finish(Fetched, u32 item, u32 column, float4 sums) const {
    Element* at = out + u64(item) * S::OUT_STRIDE + column / 32 * 16 + column % 16;
    store(at, pack(gated<S>(sums.x, sums.z), gated<S>(sums.y, sums.w)));
  }
};

// A lane's sums for one strip and eight items: [tile][the four of precision.cu].
using StripSums = float[2][4];

// What every matmul kernel is given.
template <class S, class Source, class Epilogue> struct Operands {
  const char* weights;
  const float* bias;  // [matrix][packed row]
  Source source;
  Epilogue epilogue;

  // Hands the epilogue a warp's sums for 8 * N of the group's items, from `first`.
  template <u32 N> DEVICE void finish(Group group, u32 first, u32 strip, const StripSums* sums) const {
    const u32 column = 32 * strip + lane() / 4 * 2;
    const auto index = [&](u32 i) { return first + i / 2 * 8 + lane() % 4 * 2 + i % 2; };
    u32 items[2 * N];
    typename Epilogue::Fetched fetched[2 * N] = {};
    UNROLL for (u32 i = 0; i < 2 * N; i++) items[i] = source.item(group, min(index(i), group.count - 1));
    UNROLL for (u32 i = 0; i < 2 * N; i++) {
      if (index(i) < group.count) fetched[i] = epilogue.fetch(items[i], column);
    }
    float2 low = {}, high = {};
    if constexpr (S::BIAS) {
      const float* own = bias + u64(group.matrix) * S::STRIPS * 32 + column;
      low = load<float2>(own), high = load<float2>(own + 16);
    }
    UNROLL for (u32 i = 0; i < 2 * N; i++) {
      const StripSums& own = sums[i / 2];
      float4 four = {own[0][i % 2], own[0][2 + i % 2], own[1][i % 2], own[1][2 + i % 2]};
      if constexpr (S::BIAS) four = {four.x + low.x, four.y + low.y, four.z + high.x, four.w + high.y};
      if (index(i) < group.count) epilogue.finish(fetched[i], items[i], column, four);
    }
  }
};
