//! Rotary position embeddings.

use serde::{Deserialize, Serialize};

use super::Pairing;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub theta: f64,
    pub pairing: Pairing,
    /// If it covers fewer than all of a head's values: the first so many, as if they were the head.
    pub width: Option<u32>,
    /// If only the first so many of its pairs turn.
    pub pairs: Option<u32>,
    pub scaling: Scaling,
}

/// How rope is stretched beyond the `original` positions. An `amplitude` multiplies cos and sin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scaling {
    None,
    /// Every frequency is divided by this.
    Linear(f64),
    Llama3(Llama3),
    Yarn(Yarn),
    Long(LongRope),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Llama3 {
    pub factor: f64,
    pub low_frequency: f64,
    pub high_frequency: f64,
    pub original: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Yarn {
    pub factor: f64,
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// Whether the ramp between those starts and ends at whole pairs.
    pub truncate: bool,
    pub amplitude: f64,
    pub original: u64,
}

impl Yarn {
    /// The usual amplitude, where `weight` is 1.
    pub(crate) fn amplitude(factor: f64, weight: f64) -> f64 {
        1.0 + 0.1 * weight * factor.ln()
    }

    /// The positions that it stretches `original` to.
    pub(crate) fn positions(factor: f64, original: u64) -> u64 {
        (original as f64 * factor) as u64
    }
}

/// A divisor for each pair's frequency: `long` in a deployment whose context is beyond `original`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LongRope {
    pub short: Vec<f64>,
    pub long: Vec<f64>,
    pub amplitude: f64,
    pub original: u64,
}
