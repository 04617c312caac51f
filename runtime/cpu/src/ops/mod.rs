//! The ops of the graph. Each `load` adds one to a [`Loader`](crate::Loader).
//!
//! Every op maps each row on its own, and items write disjoint parts of their outputs. The scratch
//! layout keeps an op's inputs apart from its outputs, and the backend has checked that the step's
//! rows and pages exist: the `SAFETY` comments here rest on those facts.

mod attention;
mod ends;
mod experts;
mod indexer;
mod input;
mod latent;
mod linear;
mod map;
mod qkv;
mod rope;
mod route;
mod states;
mod write;

pub use attention::Attention;
pub use ends::{Embed, Head};
pub use experts::{ExpertsDown, ExpertsUp};
pub use indexer::Select;
pub use input::{Input, Norm};
pub use latent::{Absorb, Expand, LatentAttention};
pub use linear::{Gate, Linear, Matrices};
pub use map::{Function, Map, Out};
pub use qkv::Qkv;
pub use rope::{Angles, Rotation};
pub use route::{Route, Routing};
pub use states::{Convolve, Delta};
pub use write::Write;

use crate::pass::Pass;

pub(crate) trait Op: Send + Sync {
    fn run(&self, pass: &Pass);
}

/// A key whose order is that of `score`, and among equal scores the reverse of `index`'s.
#[inline]
pub(crate) fn ranked(score: f32, index: usize) -> u64 {
    // Adding zero makes -0 equal to +0.
    let bits = (score + 0.0).to_bits();
    let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
    u64::from(ordered) << 32 | u64::from(!(index as u32))
}

/// The index in a key from [`ranked`].
#[inline]
pub(crate) fn index_of(key: u64) -> usize {
    !(key as u32) as usize
}

/// Moves the `count` best of `keys` to the front, in any order, and returns them.
pub(crate) fn best(keys: &mut [u64], count: usize) -> &mut [u64] {
    if count >= keys.len() {
        return keys;
    }
    keys.select_nth_unstable_by(count, |a, b| b.cmp(a)).0
}
