//! Rope's frequencies, computed once at build time.

use std::f64::consts::TAU;

use plimsoll_capacity::Tokens;
use plimsoll_dsl::model::{Llama3, LongRope, Rope, Scaling, Yarn};
use plimsoll_ir::Rotation;

/// The rotation that `rope` gives a head of `dim` values, in a deployment of this `context`.
pub(super) fn rotation(rope: &Rope, dim: u32, context: Tokens) -> Rotation {
    let width = rope.width.unwrap_or(dim);
    let frequency = |pair| match rope.pairs.is_none_or(|turning| pair < turning) {
        true => frequency(rope, pair, width, context) as f32,
        false => 0.0,
    };
    let amplitude = match rope.scaling {
        Scaling::Yarn(Yarn { amplitude, .. }) | Scaling::Long(LongRope { amplitude, .. }) => {
            amplitude
        }
        Scaling::None | Scaling::Linear(_) | Scaling::Llama3(_) => 1.0,
    };
    let frequencies = (0..width / 2).map(frequency).collect();
    Rotation { frequencies, amplitude: amplitude as f32, pairing: rope.pairing }
}

fn frequency(rope: &Rope, pair: u32, width: u32, context: Tokens) -> f64 {
    // Rounded to f32 where transformers rounds: far into a window, the last bit shows in the angle.
    let exponent = (2 * pair) as f32 / width as f32;
    let period = rope.theta.powf(f64::from(exponent)) as f32;
    let base = f64::from(1.0 / period);
    // These two blend the base frequency with the one that is `factor` times slower.
    let blend = |factor: f64, slowed: f64| base * (1.0 - slowed) + base / factor * slowed;
    match rope.scaling {
        Scaling::None => base,
        Scaling::Linear(factor) => base / factor,
        Scaling::Long(LongRope { ref short, ref long, original, .. }) => {
            let divisors = if context.0 > original { long } else { short };
            f64::from(1.0 / (divisors[pair as usize] as f32 * period))
        }
        Scaling::Llama3(Llama3 { factor, low_frequency, high_frequency, original }) => {
            let turns = original as f64 * base / TAU;
            blend(factor, 1.0 - ramp(turns, low_frequency, high_frequency))
        }
        Scaling::Yarn(Yarn { factor, beta_fast, beta_slow, truncate, original, .. }) => {
            let [first, last] = [beta_fast, beta_slow].map(|turns| {
                f64::from(width) * (original as f64 / (turns * TAU)).ln() / (2.0 * rope.theta.ln())
            });
            let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
            blend(factor, ramp(f64::from(pair), first.max(0.0), last.min(f64::from(width - 1))))
        }
    }
}

/// Rises from 0 at `start` to 1 at `end`.
fn ramp(at: f64, start: f64, end: f64) -> f64 {
    let length = if end == start { 0.001 } else { end - start };
    ((at - start) / length).clamp(0.0, 1.0)
}
