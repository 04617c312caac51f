// The functions that gate one projection by another, under the graph's names, and the soft cap.

enum class Activation { Silu, Gelu, Sigmoid, Clamped };

DEVICE float times_sigmoid(float factor, float logit) {
  return __fdividef(factor, 1.0f + power_of_two(-1.442695041f * logit));
}

// By S::ACTIVATION, which if it is Clamped has S::LIMIT. The comparisons let a NaN through.
template <class S> DEVICE float gated(float gate, float up) {
  if constexpr (S::ACTIVATION == Activation::Silu) {
    return times_sigmoid(gate, gate) * up;
  } else if constexpr (S::ACTIVATION == Activation::Gelu) {
    return times_sigmoid(gate, gate * fmaf(gate * gate, 0.07135482f, 1.5957692f)) * up;
  } else if constexpr (S::ACTIVATION == Activation::Sigmoid) {
    return times_sigmoid(1.0f, gate) * up;
  } else {
    static_assert(S::ACTIVATION == Activation::Clamped);
    if (gate > S::LIMIT) gate = S::LIMIT;
    if (fabsf(up) > S::LIMIT) up = up > 0 ? float(S::LIMIT) : -S::LIMIT;
    return times_sigmoid(gate, 1.702f * gate) * (up + 1.0f);
  }
}

// CAP * tanh(x / CAP). An infinity becomes NaN, so that it is still noticed.
template <class S> DEVICE float capped(float x) {
  return fmaf(x, 0.0f, times_sigmoid(2.0f * S::CAP, x * (2.0f / S::CAP)) - S::CAP);
}
