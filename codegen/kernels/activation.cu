// The functions that gate one projection by another, under the graph's names.

enum class Activation { Silu, Gelu };

// Each is x times the sigmoid of something.
template <Activation> DEVICE float logit(float x);
template <> DEVICE float logit<Activation::Silu>(float x) { return x; }
template <> DEVICE float logit<Activation::Gelu>(float x) { return x * fmaf(x * x, 0.07135482f, 1.5957692f); }

template <Activation BY> DEVICE float activate(float x) {
  return __fdividef(x, 1.0f + power_of_two(-1.442695041f * logit<BY>(x)));
}
