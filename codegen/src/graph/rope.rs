//! Rope's frequencies, computed once at build time.

use std::f64::consts::TAU;

use plimsoll_dsl::model::{Rope, Scaling};
use plimsoll_ir::Rotation;

/// The rotation that `rope` gives `width` values.
pub(super) fn rotation(rope: &Rope, width: u32) -> Rotation {
    let frequencies = (0..width / 2).map(|pair| frequency(rope, pair, width)).collect();
    let amplitude = match rope.scaling {
        Scaling::Yarn { amplitude, .. } => amplitude as f32,
        Scaling::None | Scaling::Llama3 { .. } => 1.0,
    };
    Rotation { frequencies, amplitude, pairing: rope.pairing }
}

fn frequency(rope: &Rope, pair: u32, width: u32) -> f32 {
    // Rounded to f32 where transformers rounds: far into a window, the last bit shows in the angle.
    let exponent = (2 * pair) as f32 / width as f32;
    let base = f64::from(1.0 / rope.theta.powf(f64::from(exponent)) as f32);
    // Both schemes blend the base frequency with the one that is `factor` times slower.
    let (factor, slowed) = match rope.scaling {
        Scaling::None => return base as f32,
        Scaling::Llama3 { factor, low_frequency, high_frequency, original } => {
            let turns = original as f64 * base / TAU;
            (factor, 1.0 - ramp(turns, low_frequency, high_frequency))
        }
        Scaling::Yarn { factor, beta_fast, beta_slow, original, .. } => {
            let pair_making = |turns: f64| {
                f64::from(width) * (original as f64 / (turns * TAU)).ln() / (2.0 * rope.theta.ln())
            };
            let first = pair_making(beta_fast).floor().max(0.0);
            let last = pair_making(beta_slow).ceil().min(f64::from(width - 1));
            (factor, ramp(f64::from(pair), first, last))
        }
    };
    (base * (1.0 - slowed) + base / factor * slowed) as f32
}

/// Rises from 0 at `start` to 1 at `end`.
fn ramp(at: f64, start: f64, end: f64) -> f64 {
    let length = if end == start { 0.001 } else { end - start };
    ((at - start) / length).clamp(0.0, 1.0)
}
