//! The blocks through which a token reads earlier ones.

use serde::{Deserialize, Serialize};

use super::{Pairing, Rope};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Attention {
    Grouped(Grouped),
    Latent(Latent),
    DeltaNet(DeltaNet),
}

impl Attention {
    pub fn rope(&self) -> Option<&Rope> {
        match self {
            Attention::Grouped(Grouped { rope, .. }) | Attention::Latent(Latent { rope, .. }) => {
                Some(rope)
            }
            Attention::DeltaNet(_) => None,
        }
    }

    pub fn keys(&self) -> Keys {
        match self {
            Attention::Grouped(_) | Attention::DeltaNet(_) => Keys::All,
            Attention::Latent(latent) => latent.keys,
        }
    }

    pub fn sliding_window(&self) -> Option<u64> {
        match self {
            Attention::Grouped(grouped) => grouped.sliding_window,
            Attention::Latent(_) | Attention::DeltaNet(_) => None,
        }
    }
}

/// Grouped-query attention. `heads` is a multiple of `kv_heads`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grouped {
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub rope: Rope,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// An RMS norm over each query and key head, before rope.
    pub qk_norm: bool,
    /// An RMS norm with no weight over each value head.
    pub value_norm: bool,
    /// Values come from the keys' projection, before its norm and rope.
    pub keys_as_values: bool,
    /// If a token reads only the last so many, itself included.
    pub sliding_window: Option<u64>,
    /// Multiplies scores, in the place of `1 / sqrt(head_dim)`.
    pub score_scale: Option<f64>,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f64>,
    /// Each head's softmax has one more score, which is stored and has no value.
    pub sinks: bool,
    /// Each head's query is followed by a gate, whose sigmoid multiplies that head's result.
    pub gated: bool,
}

/// Attention that caches one latent of `kv_rank` values and one rope key of `rope_dim` a token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latent {
    pub heads: u32,
    pub q_rank: u32,
    pub kv_rank: u32,
    pub nope_dim: u32,
    pub rope_dim: u32,
    pub value_dim: u32,
    /// It covers all of `rope_dim`.
    pub rope: Rope,
    /// Multiplies scores, in the place of `1 / sqrt(nope_dim + rope_dim)`.
    pub score_scale: Option<f64>,
    /// The epsilon of the two latents' RMS norms.
    pub norm_eps: f64,
    pub keys: Keys,
}

/// Which earlier tokens latent attention reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Keys {
    All,
    /// Those that this layer's indexer selects.
    Indexed(Indexer),
    /// Those that the latest `Indexed` layer selected; there always is one.
    Shared,
}

/// The sparse-attention indexer. It turns the first `rope_dim` values of its queries and its key
/// (`head_dim` is at least that) by the layer's rope. All indexers of a model have one `top_k`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Indexer {
    pub heads: u32,
    pub head_dim: u32,
    pub top_k: u32,
    pub pairing: Pairing,
    /// The epsilon of the key's LayerNorm.
    pub norm_eps: f64,
}

/// The gated delta rule, after a causal convolution. It keeps one state a sequence, and no row a
/// token. `value_heads` is a multiple of `key_heads`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeltaNet {
    pub key_heads: u32,
    pub value_heads: u32,
    pub key_dim: u32,
    pub value_dim: u32,
    /// The tokens that the convolution reads, the current one included. At least two.
    pub taps: u32,
}
