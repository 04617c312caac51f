//! The op graph: a model lowered to primitives, fused, and given a static scratch layout.

mod fuse;
mod layout;
mod lower;
mod op;
mod rope;
mod split;
mod work;

use std::ops::Range;

pub use layout::{ALIGNMENT, Layout};
pub use op::*;
use plimsoll_dsl::plan::Precision;
pub use split::balanced_stages;
pub use work::Work;

/// A forward pass: embed each row into the residual stream, run the layers, and turn the rows that
/// are sampled into logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    pub precision: Precision,
    /// Includes values that fusion removed, which no op uses and no layout places.
    pub values: Vec<Value>,
    /// The f32 residual stream. It lives for the whole step.
    pub residual: ValueId,
    /// The indexer's latest selection. It lives for the whole step, so it crosses devices too.
    pub selection: Option<ValueId>,
    pub embedding: Matrix,
    /// Each distinct kind of layer, once.
    pub blocks: Vec<Block>,
    /// Each layer's index into `blocks`.
    pub layers: Vec<usize>,
    pub final_norm: Norm,
    /// Equal to `embedding` if the two are tied.
    pub head: Matrix,
}

/// The ops of one kind of layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub ops: Vec<Op>,
    /// The elements that attention caches for a token.
    pub cache_width: u64,
    /// The elements that the indexer caches for a token; zero without one.
    pub index_width: u64,
}

impl Graph {
    /// The bytes of one element.
    pub fn element_bytes(&self, element: Element) -> u64 {
        match (element, self.precision) {
            (Element::Precision, Precision::Bf16) => 2,
            _ => 4,
        }
    }

    /// The bytes that one token caches in `layer`.
    pub fn row_bytes(&self, layer: usize) -> u64 {
        let block = &self.blocks[self.layers[layer]];
        (block.cache_width + block.index_width) * self.element_bytes(Element::Precision)
    }

    /// The bytes that one token caches in all layers.
    pub fn token_bytes(&self) -> u64 {
        (0..self.layers.len()).map(|layer| self.row_bytes(layer)).sum()
    }

    /// `layers` cut into runs of one block each: the block's index, and the run.
    pub fn runs(&self, layers: Range<usize>) -> Vec<(usize, Range<usize>)> {
        let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
        for layer in layers {
            match runs.last_mut() {
                Some((block, run)) if *block == self.layers[layer] => run.end = layer + 1,
                _ => runs.push((self.layers[layer], layer..layer + 1)),
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests;
