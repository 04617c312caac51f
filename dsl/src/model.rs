//! A checked model: blocks and their dimensions. No family is named here.

pub use plimsoll_ir::{Activation, Pairing};
use serde::{Deserialize, Serialize};

use crate::tensors::{Tensor, TensorNames};

/// Every width, rank and head size is a multiple of this, which the kernels' tiles rely on.
/// Counts (vocabulary, heads, experts, `top_k`) are free.
pub const DIMENSION_MULTIPLE: u32 = 32;

/// The most layers in a model.
pub const MAX_LAYERS: usize = 1_024;

/// The side of the square of fp8 weights that shares one scale.
pub const FP8_BLOCK: u32 = 128;

/// A pre-norm decoder: embedding, layers of attention and feed-forward, RMS norm, head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub source: Option<Hub>,
    pub vocab: u32,
    pub hidden: u32,
    /// The positions that the model was trained for.
    pub positions: u64,
    /// The epsilon of the layers', the head's and the q/k RMS norms.
    pub norm_eps: f64,
    /// Whether the head is the embedding table.
    pub tied_head: bool,
    /// Whether the checkpoint stores as fp8 the matrices for which `Tensor::is_quantised` holds.
    pub fp8: bool,
    /// One entry a layer; never empty.
    pub layers: Vec<Layer>,
    pub tensors: TensorNames,
    /// Patterns for the checkpoint's tensors that the model does without; `*` matches anything.
    pub unread: Vec<String>,
}

impl Model {
    /// The form in which a binary carries its model to start-up.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Patterns for every tensor that a checkpoint may hold and the model does without.
    pub fn unread_tensors(&self) -> Vec<String> {
        let head = self.tied_head.then(|| format!("{}.weight", self.tensors.stem(Tensor::Head)));
        self.unread.iter().cloned().chain(["*.rotary_emb.inv_freq".into()]).chain(head).collect()
    }
}

/// A checkpoint on the Hugging Face hub, pinned to one commit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hub {
    pub id: String,
    pub revision: String,
}

impl Hub {
    /// Whether `text` has the form of a repository's id: `name` or `owner/name`.
    pub fn is_id(text: &str) -> bool {
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|found| found.is_ascii_alphanumeric() || "._-".contains(found))
                && !part.contains("..")
        };
        text.split('/').count() <= 2 && text.split('/').all(is_name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub attention: Attention,
    pub ffn: Ffn,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Attention {
    Grouped(Grouped),
    Latent(Latent),
}

impl Attention {
    pub fn rope(&self) -> &Rope {
        match self {
            Attention::Grouped(Grouped { rope, .. }) | Attention::Latent(Latent { rope, .. }) => {
                rope
            }
        }
    }

    pub fn keys(&self) -> Keys {
        match self {
            Attention::Grouped(_) => Keys::All,
            Attention::Latent(latent) => latent.keys,
        }
    }
}

/// Grouped-query attention. `heads` is a multiple of `kv_heads`; `head_dim` is at most 256.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grouped {
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub rope: Rope,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// An RMS norm over each query and key head, before rope.
    pub qk_norm: bool,
    /// If a token reads only the last so many, itself included.
    pub sliding_window: Option<u64>,
}

/// Attention that caches one latent of `kv_rank` values and one rope key of `rope_dim` a token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latent {
    pub heads: u32,
    pub q_rank: u32,
    pub kv_rank: u32,
    pub nope_dim: u32,
    pub rope_dim: u32,
    pub value_dim: u32,
    /// Never scaled by yarn, whose latent form also changes the score's scale.
    pub rope: Rope,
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub theta: f64,
    pub pairing: Pairing,
    pub scaling: Scaling,
}

/// How rope is stretched beyond the `original` positions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scaling {
    None,
    Llama3 {
        factor: f64,
        low_frequency: f64,
        high_frequency: f64,
        original: u64,
    },
    /// `amplitude` multiplies cos and sin; the usual value is `1 + 0.1 ln(factor)`.
    Yarn {
        factor: f64,
        beta_fast: f64,
        beta_slow: f64,
        amplitude: f64,
        original: u64,
    },
}

/// Yarn's usual amplitude.
pub(crate) fn yarn_amplitude(factor: f64) -> f64 {
    1.0 + 0.1 * factor.ln()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ffn {
    /// `down(activation(gate) * up)`.
    Gated {
        activation: Activation,
        width: u32,
    },
    Experts(Experts),
}

/// `count` SwiGLU experts of `width`, of which each token uses `active`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: u32,
    pub active: u32,
    pub width: u32,
    pub routing: Routing,
    /// Whether the chosen experts' scores are divided by their sum.
    pub normalise: bool,
    /// Multiplies the chosen experts' scores last.
    pub scale: f64,
    /// The width of the expert that every token uses, added unscaled.
    pub shared_width: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routing {
    Softmax,
    /// Sigmoid scores; a stored bias is added for the choice, but not for the weights.
    BiasedSigmoid,
}
