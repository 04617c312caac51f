// Chooses and scores tokens, a block a sample, by the rules in the engine's `step` module. Weights
// are integers, so no sum that decides a token depends on its order. Grid: (samples).

struct Sampled {
  u32 token;  // or NONE
  float logprob;
  Scored top[MAX_TOP];
};

template <class S> struct Sampler {
  static constexpr u32 BITS = INDEX_BITS<S::VOCAB>;
  static constexpr float LARGEST_FINITE = 0x1.fffffep127f, FULL_WEIGHT = 0x1p31f;
  static constexpr u64 INVALID = ~0ull;

  const u32* count;
  const float* logits;  // [sample][STRIDE]
  float* adjusted;      // [sample][STRIDE]
  const Sample* samples;
  const Adjustment* adjustments;
  const u32* masks;  // [mask][STRIDE / 32]
  u32* slots;
  Sampled* results;

  // The highest rank, or INVALID if a value is NaN or plus infinity.
  static DEVICE u64 best(const float* values) {
    u64 rank = 0;
    each<S::THREADS>(values, S::VOCAB, [&](float value, u32 token) {
      rank = Largest{}(rank, value <= LARGEST_FINITE ? rank_of<BITS>(value, token) : INVALID);
    });
    return fold_block<S::THREADS>(rank, Largest{});
  }

  template <class Weigh> static DEVICE u64 total(const float* values, Weigh weigh) {
    u64 sum = 0;
    each<S::THREADS>(values, S::VOCAB, [&](float value, u32 token) { sum += weigh(value, token).weight; });
    return fold_block<S::THREADS>(sum, Sum{});
  }

  // A token that the mask forbids gets minus infinity.
  DEVICE const float* adjust(const Sample& sample, const float* raw) const {
    float* values = adjusted + u64(blockIdx.x) * S::STRIDE;
    each<S::THREADS>(raw, S::VOCAB, [&](float value, u32 token) {
      const u32 word = sample.mask == NONE ? ~0u : masks[u64(sample.mask) * (S::STRIDE / 32) + token / 32];
      values[token] = word >> token % 32 & 1 ? value : MINUS_INFINITY;
    });
    __syncthreads();
    for (u32 i = sample.adjustments + threadIdx.x; i < sample.adjustments_end; i += S::THREADS) {
      const Adjustment change = adjustments[i];
      float value = values[change.token];
      if (value == MINUS_INFINITY) continue;
      value = (value > 0 ? value / change.repetition : value * change.repetition) + change.add;
      values[change.token] = value != value ? MINUS_INFINITY : fminf(fmaxf(value, -LARGEST_FINITE), LARGEST_FINITE);
    }
    __syncthreads();
    return values;
  }

  static DEVICE u32 draw(Histogram& bins, const Sample& sample, const float* values, float largest) {
    // Each rule raises the lowest rank that is kept, or the least weight.
    u64 lowest = 0;
    float least = 0;
    const float sharpness = __frcp_rn(sample.temperature);
    const auto by_rank = [&](float value, u32 token) {
      const u64 rank = rank_of<BITS>(value, token);
      if (rank < lowest) return Weighed{rank, 0};
      const u32 weight = expf((value - largest) * sharpness) * FULL_WEIGHT;
      return Weighed{rank, float(weight) >= least ? weight : 0};
    };
    if (sample.token_or_top_k > 0 && sample.token_or_top_k < S::VOCAB) {
      lowest = rank_of_best<S::THREADS, BITS>(bins, values, S::VOCAB, sample.token_or_top_k);
    }
    if (sample.top_p < 1) {
      const u64 wanted = ceil(double(total(values, by_rank)) * double(sample.top_p));
      const u64 bound = threshold<S::THREADS, 32 + BITS>(bins, values, S::VOCAB, wanted ? wanted : 1, by_rank);
      lowest = Largest{}(lowest, bound);
    }
    least = sample.min_p * FULL_WEIGHT;
    const u64 sum = total(values, by_rank);
    if (sum == 0) return NONE;
    const u64 target = (sum >> 32) * sample.uniform + (u64(u32(sum)) * sample.uniform >> 32);
    const auto by_token = [&](float value, u32 token) {
      return Weighed{index_of<BITS>(token), by_rank(value, token).weight};
    };
    return index_of<BITS>(threshold<S::THREADS, BITS, true>(bins, values, S::VOCAB, target + 1, by_token));
  }

  DEVICE u32 choose(Histogram& bins, const Sample& sample, const float* values, u64 rank) const {
    if (sample.pick == GIVEN) return sample.token_or_top_k;
    if (sample.mask != NONE || sample.adjustments < sample.adjustments_end) {
      values = adjust(sample, values);
      rank = best(values);
    }
    const float largest = values[index_of<BITS>(rank)];
    if (largest == MINUS_INFINITY) return NONE;
    return sample.pick == GREEDY ? index_of<BITS>(rank) : draw(bins, sample, values, largest);
  }

  static DEVICE void score(Histogram& bins, const float* raw, u64 rank, u32 token, u32 wanted, Sampled& result) {
    __shared__ u64 ranks[MAX_TOP];
    __shared__ u32 found;
    if (threadIdx.x == 0) found = 0;
    const float largest = raw[index_of<BITS>(rank)];
    float sum = 0;
    each<S::THREADS>(raw, S::VOCAB, [&](float value, u32) { sum += expf(value - largest); });
    const float log_sum = logf(fold_block<S::THREADS>(sum, Sum{}));
    if (threadIdx.x == 0) result.logprob = raw[token] - largest - log_sum;
    if (wanted == 0) return;

    const u64 lowest = wanted == 1 ? rank : rank_of_best<S::THREADS, BITS>(bins, raw, S::VOCAB, wanted);
    each<S::THREADS>(raw, S::VOCAB, [&](float value, u32 other) {
      if (const u64 own = rank_of<BITS>(value, other); own >= lowest) ranks[atomicAdd(&found, 1)] = own;
    });
    __syncthreads();
    if (threadIdx.x >= wanted) return;
    u32 place = 0;
    for (u32 i = 0; i < wanted; i++) place += ranks[i] > ranks[threadIdx.x];
    const u32 own = index_of<BITS>(ranks[threadIdx.x]);
    result.top[place] = {own, raw[own] - largest - log_sum};
  }

  DEVICE void run() const {
    __shared__ Histogram bins;
    await_earlier_kernels();
    if (blockIdx.x >= *count) return;
    const Sample sample = samples[blockIdx.x];
    const float* raw = logits + u64(blockIdx.x) * S::STRIDE;
    Sampled& result = results[blockIdx.x];
    if (threadIdx.x < MAX_TOP) result.top[threadIdx.x] = {};
    const u64 rank = best(raw);
    const u32 token = rank == INVALID ? NONE : choose(bins, sample, raw, rank);
    if (threadIdx.x == 0) {
      result.token = token;
      result.logprob = 0;
      if (sample.pick != GIVEN) slots[sample.slot] = token == NONE ? 0 : token;
    }
    if (token != NONE && sample.logprobs != NONE) {
      score(bins, raw, rank, token, min(sample.logprobs, S::VOCAB), result);
    }
  }
};
