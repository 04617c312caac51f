//! The fused ops that both backends emit. Every op maps each row of a step on its own.

use plimsoll_dsl::model::{Experts, Pairing};

/// An index into `Graph::values`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ValueId(pub usize);

/// An activation: `width` elements for each row of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    pub name: &'static str,
    pub width: u64,
    pub element: Element,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// bf16 or f32, as the deployment says.
    Precision,
    F32,
    U32,
}

/// Some consecutive columns of a value. `offset` is a multiple of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub value: ValueId,
    pub offset: u64,
    pub width: u64,
}

/// A matrix of `rows` outputs by `columns` inputs, row-major in the checkpoint. `columns` is a
/// multiple of 32. `{layer}` and `{expert}` in the name stand for numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub name: String,
    pub rows: u64,
    pub columns: u64,
    pub storage: Storage,
}

/// How a matrix is held in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// At the deployment's precision, whichever of bf16, f16 and f32 the checkpoint has.
    Precision,
    /// e4m3, times one f32 scale for each 128 × 128 block. Edge blocks are partial.
    Fp8,
    /// Quantised at load.
    Int8,
}

/// A norm's gain or a bias. It is held as f32.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vector {
    pub name: String,
    pub length: u64,
}

/// `x / sqrt(mean(x²) + eps) * gain`, computed in f32.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub gain: Vector,
    pub eps: f32,
}

/// A matmul's left side: an f32 view that is normalised and then rounded to the precision, or a
/// view that is at the precision already.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub view: View,
    pub norm: Option<Norm>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

/// Turns pair `i` by the angle `position as f32 * frequencies[i]` (an f32 product), with cos and
/// sin multiplied by `amplitude`. It covers `2 * frequencies.len()` values.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    pub frequencies: Vec<f32>,
    pub amplitude: f32,
    pub pairing: Pairing,
}

/// The shape of grouped-query attention. A token's cache row is `2 * kv_heads * head_dim` wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
}

/// The shape of latent attention. A token's cache row is its latent, then its rope key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentHeads {
    pub heads: u64,
    pub kv_rank: u64,
    pub nope_dim: u64,
    pub rope_dim: u64,
    pub value_dim: u64,
}

/// `input × parts`, with f32 sums. The parts have one storage, and their outputs lie side by side.
/// Only the last part's rows may be other than a multiple of 32.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub input: Input,
    pub parts: Vec<Projection>,
    pub epilogue: Epilogue,
}

/// What a [`Linear`] does with its sums, once any bias is added.
#[derive(Clone, Debug, PartialEq)]
pub enum Epilogue {
    /// Keeps them, in f32. The value's width is rounded up to a multiple of 32.
    Store(ValueId),
    /// Adds them to the residual stream.
    Residual,
    /// The parts are gate and up; keeps `silu(gate) * up`, at the precision.
    SwiGlu(ValueId),
    /// The parts are query, key and value.
    Qkv(Qkv),
}

/// Normalises each query and key head if `norms` says so, and rotates it. The query is kept at the
/// precision; key and value go to the layer's cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Qkv {
    pub shape: Heads,
    /// The query's norm and the key's.
    pub norms: Option<[Norm; 2]>,
    pub rotation: Rotation,
    pub query: ValueId,
}

/// One step of a layer.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Linear(Linear),
    /// Causal softmax attention over the layer's cache. `query` and `out` are `heads * head_dim`
    /// wide, at the precision.
    Attention {
        shape: Heads,
        scale: f32,
        query: ValueId,
        out: ValueId,
    },
    /// Chooses each row's experts from the router's f32 logits; ties go to the lower index.
    /// `choices` (u32) and `weights` (f32) are `active` wide, in ascending order of expert.
    Route {
        experts: Experts,
        logits: View,
        bias: Option<Vector>,
        choices: ValueId,
        weights: ValueId,
    },
    /// `silu(gate) * up` of each chosen expert. `out` is `active * width` wide, at the precision.
    ExpertsUp {
        experts: Experts,
        input: Input,
        choices: ValueId,
        gate: Matrix,
        up: Matrix,
        out: ValueId,
    },
    /// Projects each chosen expert's part of `input` down into `parts` (`active * hidden` wide,
    /// f32), then adds those to the residual stream, weighted, in the order of `choices`.
    ExpertsDown {
        experts: Experts,
        input: ValueId,
        choices: ValueId,
        weights: ValueId,
        down: Matrix,
        parts: ValueId,
    },
    /// Normalises the first `kv_rank` values of the f32 `input`, rotates the `rope_dim` after
    /// them, and writes both to the layer's cache.
    LatentStore {
        shape: LatentHeads,
        input: View,
        norm: Norm,
        rotation: Rotation,
    },
    /// Puts the f32 `key` through a LayerNorm (`norm`'s gain and eps, and `bias`), rotates its
    /// first values, and writes it to the layer's index cache.
    IndexStore {
        key: View,
        norm: Norm,
        bias: Vector,
        rotation: Rotation,
    },
    /// Scores every position up to the row's own: the sum over heads of `weight * relu(q · key)`,
    /// where `q` is that head of the f32 `query` with its first values rotated. `out` (u32,
    /// `top_k` wide) gets the best `min(top_k, position + 1)` positions in ascending order; ties
    /// go to the lower position. `weights` is f32, one a head.
    Select {
        query: View,
        weights: View,
        head_dim: u64,
        top_k: u64,
        rotation: Rotation,
        out: ValueId,
    },
    /// Each head of the f32 `query` is `nope_dim` values and then `rope_dim`. Carries the former
    /// into the latent's space through the head's key rows of `kv_up`, and rotates the latter.
    /// `out` is `heads * (kv_rank + rope_dim)` wide, at the precision. `kv_up` holds, for each
    /// head, `nope_dim` key rows and then `value_dim` value rows.
    Absorb {
        shape: LatentHeads,
        query: View,
        kv_up: Matrix,
        rotation: Rotation,
        out: ValueId,
    },
    /// Softmax attention of every head over the cached rows at the selected positions, or at all
    /// of them. A row is the key, and its latent the value. `out` is `heads * kv_rank` wide, at
    /// the precision.
    LatentAttention {
        shape: LatentHeads,
        scale: f32,
        query: ValueId,
        selection: Option<ValueId>,
        out: ValueId,
    },
    /// Each head's result through its value rows of `kv_up`, the matrix that `Absorb` reads. `out`
    /// is `heads * value_dim` wide, at the precision.
    Expand {
        shape: LatentHeads,
        input: ValueId,
        kv_up: Matrix,
        out: ValueId,
    },
}

impl Op {
    /// The values that this op reads or writes, but for the residual stream as an output.
    pub fn values(&self) -> Vec<ValueId> {
        match self {
            Op::Linear(Linear { input, epilogue, .. }) => match epilogue {
                Epilogue::Residual => vec![input.view.value],
                Epilogue::Store(out) | Epilogue::SwiGlu(out) => vec![input.view.value, *out],
                Epilogue::Qkv(qkv) => vec![input.view.value, qkv.query],
            },
            Op::Attention { query, out, .. } => vec![*query, *out],
            Op::Route { logits, choices, weights, .. } => vec![logits.value, *choices, *weights],
            Op::ExpertsUp { input, choices, out, .. } => vec![input.view.value, *choices, *out],
            Op::ExpertsDown { input, choices, weights, parts, .. } => {
                vec![*input, *choices, *weights, *parts]
            }
            Op::LatentStore { input, .. } => vec![input.value],
            Op::IndexStore { key, .. } => vec![key.value],
            Op::Select { query, weights, out, .. } => vec![query.value, weights.value, *out],
            Op::Absorb { query, out, .. } => vec![query.value, *out],
            Op::LatentAttention { query, selection, out, .. } => {
                [*query, *out].into_iter().chain(*selection).collect()
            }
            Op::Expand { input, out, .. } => vec![*input, *out],
        }
    }

    /// The matrices and vectors that this op reads. An expert's matrix is listed once.
    pub fn weights(&self) -> (Vec<&Matrix>, Vec<&Vector>) {
        fn gain(input: &Input) -> Option<&Vector> {
            input.norm.as_ref().map(|norm| &norm.gain)
        }
        match self {
            Op::Linear(Linear { input, parts, epilogue }) => {
                let mut vectors = Vec::from_iter(gain(input));
                vectors.extend(parts.iter().filter_map(|part| part.bias.as_ref()));
                if let Epilogue::Qkv(Qkv { norms: Some(norms), .. }) = epilogue {
                    vectors.extend(norms.iter().map(|norm| &norm.gain));
                }
                (parts.iter().map(|part| &part.matrix).collect(), vectors)
            }
            Op::Route { bias, .. } => (vec![], bias.iter().collect()),
            Op::ExpertsUp { input, gate, up, .. } => (vec![gate, up], Vec::from_iter(gain(input))),
            Op::ExpertsDown { down, .. } => (vec![down], vec![]),
            Op::LatentStore { norm, .. } => (vec![], vec![&norm.gain]),
            Op::IndexStore { norm, bias, .. } => (vec![], vec![&norm.gain, bias]),
            Op::Absorb { kv_up, .. } | Op::Expand { kv_up, .. } => (vec![kv_up], vec![]),
            Op::Attention { .. } | Op::Select { .. } | Op::LatentAttention { .. } => {
                (vec![], vec![])
            }
        }
    }

    /// The f32 matmul results that this op reads.
    pub(super) fn views_mut(&mut self) -> Vec<&mut View> {
        match self {
            Op::Route { logits: view, .. }
            | Op::LatentStore { input: view, .. }
            | Op::IndexStore { key: view, .. }
            | Op::Absorb { query: view, .. } => vec![view],
            Op::Select { query, weights, .. } => vec![query, weights],
            _ => vec![],
        }
    }
}
