//! The functions that gate one projection by another.

use serde::{Deserialize, Serialize};

/// The CUDA kernels have an enum with the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Silu,
}

impl Activation {
    /// Each in order, with the name of the block that a spec gates by it.
    pub const BLOCKS: &[(&str, Activation)] = &[("swiglu", Activation::Silu)];

    /// Each, under the names that transformers gives it.
    pub const IN_CONFIGS: &[(&str, Activation)] =
        &[("silu", Activation::Silu), ("swish", Activation::Silu)];

    pub fn block(self) -> &'static str {
        Activation::BLOCKS[self as usize].0
    }

    /// Its definition.
    pub fn of(self, x: f64) -> f64 {
        match self {
            Activation::Silu => x / (1.0 + (-x).exp()),
        }
    }
}
