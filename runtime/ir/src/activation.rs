//! The functions that gate one projection by another.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use crate::plain::formulas::sigmoid;

/// The CUDA kernels have an enum with the same names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activation {
    Silu,
    /// In its tanh form.
    Gelu,
    Sigmoid,
    /// `gate * sigmoid(1.702 * gate) * (up + 1)`, once the gate is at most this, and `up` within it
    /// on both sides.
    Clamped(f32),
}

impl Activation {
    /// Its definition.
    pub fn gate(self, gate: f64, up: f64) -> f64 {
        match self {
            Activation::Silu => gate * sigmoid(gate) * up,
            Activation::Gelu => {
                let inner = (2.0 / PI).sqrt() * (gate + 0.044_715 * gate.powi(3));
                gate / 2.0 * (1.0 + inner.tanh()) * up
            }
            Activation::Sigmoid => sigmoid(gate) * up,
            Activation::Clamped(limit) => {
                let limit = f64::from(limit);
                let gate = gate.clamp(f64::NEG_INFINITY, limit);
                gate * sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1.0)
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
                Activation::Silu,
                [-0.142_277_619_532_700_35, 0.311_229_665_600_927_3, 1.761_594_155_955_764_6],
            ),
            (
                Activation::Gelu,
                [-0.003_637_392_081_772_994, 0.345_714_009_825_143_94, 1.954_597_694_087_775],
            ),
        ];
        for (activation, wanted) in cases {
            let error = |(x, y): (f64, f64)| (activation.gate(x, 1.0) - y).abs();
            let errors = [-3.0, 0.5, 2.0].into_iter().zip(wanted).map(error);
            assert!(errors.fold(0.0, f64::max) < 1e-12, "{activation:?}");
        }
    }

    #[test]
    fn a_clamp_holds_the_gate_only_from_above() {
        let gate = |gate, up| Activation::Clamped(1.5).gate(gate, up);
        assert_eq!([gate(9.0, 9.0), gate(1.0, -9.0)], [gate(1.5, 1.5), gate(1.0, -1.5)]);
        assert!(gate(-3.0, 0.0) > gate(-1.5, 0.0));
    }
}
