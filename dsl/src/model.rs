//! A checked model: blocks and their dimensions. No family is named here.

mod attention;
mod ffn;
mod rope;

pub use plimsoll_ir::{Activation, Pairing};
use serde::{Deserialize, Serialize};

pub use self::attention::*;
pub use self::ffn::*;
pub use self::rope::*;
use crate::quantisation::Quantisation;
use crate::tensors::{Tensor, TensorNames};

/// Every width, rank and head size is a multiple of this, which the kernels' tiles rely on.
/// Counts (vocabulary, heads, experts, `top_k`) are free.
pub const DIMENSION_MULTIPLE: u32 = 32;

/// The most layers in a model.
pub const MAX_LAYERS: usize = 1_024;

/// A decoder: embedding, layers of attention and feed-forward, RMS norm, head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub source: Option<Hub>,
    pub vocab: u32,
    pub hidden: u32,
    /// The positions that the model was trained for.
    pub positions: u64,
    /// That of the layers, of the head, and of query and key heads.
    pub norm: Rms,
    /// Multiplies a token's embedding, and not a tied head.
    pub embedding_scale: f64,
    /// Logits become `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f64>,
    /// Whether the head is the embedding table.
    pub tied_head: bool,
    /// How the checkpoint stores them.
    pub matrices: Quantisation,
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
        let unread = self.unread.iter().cloned().chain(self.matrices.unread());
        unread.chain(["*.rotary_emb.inv_freq".into()]).chain(head).collect()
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

/// An RMS norm that multiplies by `offset` plus its stored weight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rms {
    pub eps: f64,
    pub offset: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub attention: Attention,
    pub ffn: Ffn,
    /// Whether each branch's result is normalised too, before it joins the residual stream.
    pub output_norms: bool,
    /// Whether the layer ends by multiplying the residual stream by a stored number.
    pub stored_scale: bool,
}
