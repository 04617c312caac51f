//! What each op computes, in enough detail for a plain twin on the host. The compiler's op graph
//! documents the arithmetic.

use serde::{Deserialize, Serialize};

use crate::{Address, Matrix, Values, Vector};

/// An op, with the places of its operands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Meaning {
    /// Flags the spans whose pages' stamps are not as the step expects.
    CheckStamps,
    /// Each row's cosines and sines, interleaved.
    Angles {
        rope: Rope,
        out: Values,
    },
    Embed {
        table: Matrix,
        out: Values,
    },
    Linear(Linear),
    Attention(Attention),
    Route(Route),
    /// `matrix` is gate and up.
    ExpertsUp {
        input: Input,
        choices: Values,
        matrix: Matrix,
        out: Values,
    },
    ExpertsDown {
        input: Values,
        choices: Values,
        weights: Values,
        matrix: Matrix,
        residual: Values,
    },
    StoreRow(StoreRow),
    Select(Select),
    /// Matrix `i` times the start of head `i`. Rope turns the rest of the head, if there is any.
    PerHead {
        input: Values,
        matrix: Matrix,
        rope: Option<Rope>,
        out: Values,
    },
    Sample {
        logits: Values,
    },
}

/// A rotation of `2 * frequencies.len()` values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    pub amplitude: f32,
    /// Whether pairs are neighbours rather than halves.
    pub neighbours: bool,
}

/// An RMS norm.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub gain: Address,
    pub eps: f32,
}

/// A matmul's left side.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub values: Values,
    pub norm: Option<Norm>,
}

/// A dense matmul.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Linear {
    pub input: Input,
    /// Whether it maps the samples' rows only.
    pub sampled: bool,
    pub matrix: Matrix,
    pub bias: Option<Vector>,
    pub epilogue: Epilogue,
    pub out: Values,
}

/// What becomes of a matmul's sums.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Epilogue {
    Store,
    Add,
    SwiGlu,
    /// The query goes to `out`; key and value go to the cache.
    Qkv {
        head_dim: u64,
        norms: Option<[Norm; 2]>,
        rope: Rope,
    },
}

/// Softmax attention. A key starts at `kv_head * key_dim` of a cache row, and its value at
/// `value_start + kv_head * value_dim`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: u64,
    pub kv_heads: u64,
    pub key_dim: u64,
    pub value_dim: u64,
    pub value_start: u64,
    pub scale: f32,
    pub query: Values,
    pub selection: Option<Values>,
    pub out: Values,
}

/// The choice of experts: by biased sigmoids if there is a bias, else by softmax.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub logits: Values,
    pub bias: Option<Address>,
    pub normalise: bool,
    pub scale: f32,
    pub choices: Values,
    pub weights: Values,
}

/// Normalises the first `normed` values, turns those from `turned`, and writes all to a cache row
/// from `start`. With a bias, the norm is a LayerNorm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreRow {
    pub input: Values,
    pub normed: u64,
    pub norm: Norm,
    pub bias: Option<Address>,
    pub turned: u64,
    pub rope: Rope,
    pub start: u64,
}

/// The indexer's selection. Its key lies in a cache row from `key_start`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Select {
    pub query: Values,
    pub weights: Values,
    pub rope: Rope,
    pub key_start: u64,
    pub out: Values,
}
