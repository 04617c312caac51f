// The ops that carry a state through a span's rows. They take a token at a time, in prefill as in
// decode, and hold the state as they compute it, so no bit depends on where a step ends.

// One layer's part of a pool of states. A stamp counts the rows that its state has taken in.
template <class S> struct States {
  float* pages;   // [page][STATE_WIDTH], of which an op's store starts at START
  Stamp* stamps;  // [page][its group's layers], from this layer's
  u64 layers;
  const u32* bad;  // [span]

  DEVICE float* at(u32 page) const { return pages + u64(page) * S::STATE_WIDTH + S::START; }
};

// Runs first in a step. In every layer, a span's state must have taken in exactly the rows before the
// span's, and a second page must be empty. Grid: (spans).
template <class S> struct CheckStates {
  const u32* count;
  const u32* enabled;
  const Course* courses;
  const Stamp* stamps;  // [page][layers]
  u64 layers;
  u32* bad;

  DEVICE void run() const {
    await_earlier_kernels();
    if (blockIdx.x >= *count || !*enabled) return;
    const Course course = courses[blockIdx.x];
    bool wrong = false;
    for (u32 layer = threadIdx.x; layer < layers; layer += S::THREADS) {
      const Stamp from = stamps[course.from * layers + layer], to = stamps[course.to * layers + layer];
      wrong |= from.generation != course.from_generation || from.rows != course.position;
      wrong |= to.generation != course.to_generation || (course.to != course.from && to.rows != 0);
    }
    if (wrong) atomicOr(&bad[blockIdx.x], 1);
  }
};

// A thread takes one channel. Grid: (spans, WIDTH / threads).
template <class S> struct Convolve {
  const u32* count;
  const Course* courses;
  States<S> states;      // [TAPS - 1][WIDTH]: the latest inputs, from the oldest
  const float* weights;  // [TAPS][WIDTH]
  const float* input;    // [row][IN_STRIDE]
  float* out;            // [row][WIDTH]

  DEVICE void run() const {
    await_earlier_kernels();
    const u32 channel = blockIdx.y * S::THREADS + threadIdx.x;
    if (blockIdx.x >= *count || channel >= S::WIDTH) return;
    const Course course = courses[blockIdx.x];
    const bool bad = states.bad[blockIdx.x];
    // The inputs before a row are in all but the first.
    float window[S::TAPS] = {}, taps[S::TAPS];
    UNROLL for (u32 tap = 0; tap < S::TAPS; tap++) {
      taps[tap] = weights[tap * S::WIDTH + channel];
      if (tap > 0 && course.position > 0 && !bad) window[tap] = states.at(course.from)[(tap - 1) * S::WIDTH + channel];
    }
    for (u64 row = course.row; row < course.row + course.rows; row++) {
      float sum = 0;
      UNROLL for (u32 tap = 0; tap < S::TAPS; tap++) {
        window[tap] = tap + 1 < S::TAPS ? window[(tap + 1) % S::TAPS] : input[row * S::IN_STRIDE + channel];
        sum = fmaf(window[tap], taps[tap], sum);
      }
      out[row * S::WIDTH + channel] = times_sigmoid(sum, sum);
    }
    if (bad) return;
    UNROLL for (u32 tap = 1; tap < S::TAPS; tap++) states.at(course.to)[(tap - 1) * S::WIDTH + channel] = window[tap];
  }
};

// The gated delta rule. Four lanes share a column of a head's state, in registers, so no warp waits for
// another. It is the last to write its layer's state, and so stamps it. Grid: (spans, HEADS, DIM / 32).
template <class S> struct Delta {
  static constexpr u32 OWN = S::KEY_DIM / 4;
  static constexpr u32 VALUES = 2 * S::KEY_HEADS * S::KEY_DIM, WIDTH = VALUES + S::HEADS * S::DIM;
  static_assert(S::THREADS == 128);

  const u32* count;
  const Course* courses;
  States<S> states;                   // [HEADS][KEY_DIM][DIM]
  const float *rates, *step_biases;   // [HEADS]
  const float* input;                 // [row][WIDTH]: queries, keys, values
  const float *steps, *strengths;     // [row][STEP_STRIDE], [row][STRENGTH_STRIDE]
  float* out;                         // [row][HEADS][DIM]

  // Loads this lane's part of a query or a key, and gives the inverse of the whole one's length.
  static DEVICE float fetch(const float* head, float (&own)[OWN]) {
    float squares = 0;
    UNROLL for (u32 i = 0; i < OWN; i += 4) {
      const float4 x = load<float4>(head + lane() % 4 * OWN + i);
      own[i] = x.x, own[i + 1] = x.y, own[i + 2] = x.z, own[i + 3] = x.w;
      squares += fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w);
    }
    return rsqrtf(fold_lanes<1, 4>(squares, Sum{}) + 1e-6f);
  }

  static DEVICE float dot(const float (&a)[OWN], const float (&b)[OWN]) {
    float sums[4] = {};
    UNROLL for (u32 i = 0; i < OWN; i++) sums[i % 4] = fmaf(a[i], b[i], sums[i % 4]);
    return fold_lanes<1, 4>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum{});
  }

  DEVICE void run() const {
    await_earlier_kernels();
    if (blockIdx.x >= *count) return;
    const Course course = courses[blockIdx.x];
    const bool bad = states.bad[blockIdx.x];
    const u32 head = blockIdx.y, column = blockIdx.z * 32 + threadIdx.x / 4;
    const u32 first = (head * S::KEY_DIM + lane() % 4 * OWN) * S::DIM + column;
    float state[OWN] = {};
    if (course.position > 0 && !bad) {
      UNROLL for (u32 i = 0; i < OWN; i++) state[i] = states.at(course.from)[first + i * S::DIM];
    }
    const float rate = expf(rates[head]), step_bias = step_biases[head];
#pragma unroll 1
    for (u64 row = course.row; row < course.row + course.rows; row++) {
      const float* all = input + row * WIDTH;
      const float* query = all + head / (S::HEADS / S::KEY_HEADS) * S::KEY_DIM;
      const float step = steps[row * S::STEP_STRIDE + head] + step_bias;
      const float decay = expf(-rate * (fmaxf(step, 0.0f) + log1pf(expf(-fabsf(step)))));
      const float strength = times_sigmoid(1.0f, strengths[row * S::STRENGTH_STRIDE + head]);
      float own[OWN];
      const float key_scale = fetch(query + VALUES / 2, own);
      const float surprise = fmaf(dot(state, own), -decay * key_scale, all[VALUES + head * S::DIM + column]);
      const float change = surprise * (strength * key_scale);
      UNROLL for (u32 i = 0; i < OWN; i++) state[i] = fmaf(change, own[i], state[i] * decay);
      const float query_scale = fetch(query, own) * S::QUERY_SCALE;
      const float result = dot(state, own) * query_scale;
      if (lane() % 4 == 0) out[(row * S::HEADS + head) * S::DIM + column] = result;
    }
    if (bad) return;
    UNROLL for (u32 i = 0; i < OWN; i++) states.at(course.to)[first + i * S::DIM] = state[i];
    if (first == 0) states.stamps[course.to * states.layers].rows = course.position + course.rows;
  }
};
