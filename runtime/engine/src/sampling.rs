//! The plain twin of every backend's sampler, and the source of random draws.

use std::cmp::Ordering;

use crate::step::{Draw, Pick, Sample, Sampled, Step};

/// The weight of the largest logit.
const FULL_WEIGHT: f32 = (1u64 << 31) as f32;

/// Applies the rules in [`crate::step`] to one row of logits, as directly as they are stated.
///
/// An adjusted logit is clamped to the finite range, unless it was −∞ already, so that no
/// penalty can overflow. A token whose logit is −∞ is never chosen.
pub fn plain(logits: &[f32], sample: &Sample, step: &Step) -> Sampled {
    if logits.iter().any(|logit| logit.is_nan() || *logit == f32::INFINITY) {
        return Sampled::default();
    }
    let token = match sample.pick {
        Pick::Given(token) => Some(token),
        Pick::Greedy => candidates(logits, sample, step).into_iter().min_by(rank).map(|c| c.0),
        Pick::Draw(rules) => draw(candidates(logits, sample, step), &rules),
    };
    let mut sampled = Sampled { token, ..Sampled::default() };
    if let (Some(token), Some(alternatives)) = (token, sample.logprobs) {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max) as f64;
        let sum: f64 = logits.iter().map(|&logit| (logit as f64 - largest).exp()).sum();
        let logprob = |logit: f32| (logit as f64 - largest - sum.ln()) as f32;
        sampled.logprob = logprob(logits[token as usize]);
        let mut ranked: Vec<_> = (0..).zip(logits.iter().copied()).collect();
        ranked.sort_by(rank);
        for (top, (id, logit)) in sampled.top.iter_mut().zip(ranked).take(alternatives as usize) {
            *top = (id, logprob(logit));
        }
    }
    sampled
}

/// The larger logit first, then the lower token.
fn rank(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.partial_cmp(&a.1).unwrap_or(Ordering::Equal).then(a.0.cmp(&b.0))
}

/// The tokens that the mask allows, with their adjusted logits.
fn candidates(logits: &[f32], sample: &Sample, step: &Step) -> Vec<(u32, f32)> {
    let mut all: Vec<_> = (0u32..).zip(logits.iter().copied()).collect();
    let changes = sample.adjustments.start as usize..sample.adjustments.end as usize;
    for change in &step.adjustments[changes] {
        let logit = &mut all[change.token as usize].1;
        if logit.is_finite() {
            let penalised =
                if *logit > 0.0 { *logit / change.repetition } else { *logit * change.repetition };
            *logit = (penalised + change.add).clamp(f32::MIN, f32::MAX);
        }
    }
    let words = logits.len().div_ceil(32);
    let mask = sample.mask.map(|index| &step.masks[index as usize * words..][..words]);
    let allowed = |token: u32| mask.is_none_or(|m| m[token as usize / 32] >> (token % 32) & 1 == 1);
    all.retain(|&(token, logit)| logit.is_finite() && allowed(token));
    all
}

fn draw(mut ranked: Vec<(u32, f32)>, rules: &Draw) -> Option<u32> {
    ranked.sort_by(rank);
    let largest = ranked.first()?.1;
    if rules.top_k > 0 {
        ranked.truncate(rules.top_k as usize);
    }
    let weigh = |logit: f32| (((logit - largest) / rules.temperature).exp() * FULL_WEIGHT) as u64;
    let mut kept: Vec<_> = ranked.into_iter().map(|(id, logit)| (id, weigh(logit))).collect();
    let total = |kept: &[(u32, u64)]| kept.iter().map(|(_, weight)| weight).sum::<u64>();

    let (needed, mut sum) = (total(&kept) as f64 * rules.top_p as f64, 0);
    let last = kept.iter().position(|(_, weight)| {
        sum += weight;
        sum as f64 >= needed
    })?;
    kept.truncate(last + 1);
    kept.retain(|&(_, weight)| weight as f64 >= rules.min_p as f64 * FULL_WEIGHT as f64);

    kept.sort_unstable();
    let (target, mut sum) = (((total(&kept) as u128 * rules.uniform as u128) >> 32) as u64, 0);
    let chosen = kept.iter().find(|(_, weight)| {
        sum += weight;
        sum > target
    });
    chosen.map(|&(token, _)| token)
}

/// The random bits for the token at `position`. They depend on nothing else, so that batching and
/// preemption cannot change them.
pub fn uniform(seed: u64, choice: u32, position: u32) -> u32 {
    let mut input = [0; 16];
    input[..8].copy_from_slice(&seed.to_le_bytes());
    input[8..12].copy_from_slice(&choice.to_le_bytes());
    input[12..].copy_from_slice(&position.to_le_bytes());
    let [a, b, c, d, ..] = *blake3::hash(&input).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}
