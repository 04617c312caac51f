//! The functions that gate one projection by another.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// The CUDA kernels have an enum with the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Silu,
    /// In its tanh form.
    Gelu,
}

impl Activation {
    /// Each in order, with the name of the block that a spec gates by it.
    pub const BLOCKS: &[(&str, Activation)] =
        &[("swiglu", Activation::Silu), ("geglu", Activation::Gelu)];

    /// Each, under the names that transformers gives it.
    pub const IN_CONFIGS: &[(&str, Activation)] = &[
        ("silu", Activation::Silu),
        ("swish", Activation::Silu),
        ("gelu_pytorch_tanh", Activation::Gelu),
        ("gelu_new", Activation::Gelu),
    ];

    pub fn block(self) -> &'static str {
        Activation::BLOCKS[self as usize].0
    }

    /// Its definition.
    pub fn of(self, x: f64) -> f64 {
        match self {
            Activation::Silu => x / (1.0 + (-x).exp()),
            Activation::Gelu => {
                x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_has_pytorchs_values() {
        let cases = [
            (
                "swiglu",
                [-0.142_277_619_532_700_35, 0.311_229_665_600_927_3, 1.761_594_155_955_764_6],
            ),
            (
                "geglu",
                [-0.003_637_392_081_772_994, 0.345_714_009_825_143_94, 1.954_597_694_087_775],
            ),
        ];
        for (&(name, activation), (block, wanted)) in Activation::BLOCKS.iter().zip(cases) {
            assert_eq!([name, activation.block()], [block; 2]);
            let errors =
                [-3.0, 0.5, 2.0].into_iter().zip(wanted).map(|(x, y)| (activation.of(x) - y).abs());
            assert!(errors.fold(0.0, f64::max) < 1e-12, "{name}");
        }
    }
}
