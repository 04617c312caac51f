//! The sampling rules of [`plimsoll_engine::step`], without sorting the vocabulary.

use plimsoll_engine::step::{Draw, MAX_TOP, Pick, Sample, Sampled, Step};

use crate::kernels::Kernels;
use crate::memory::Scratch;
use crate::ops::{best, index_of, ranked};

/// The weight of the largest logit.
const FULL_WEIGHT: f32 = (1u64 << 31) as f32;

/// Picks from one row of `vocab` logits, which is padded to whole panels. `scratch` is four such
/// rows.
pub fn sample(
    kernels: &Kernels,
    logits: &mut [f32],
    vocab: usize,
    sample: &Sample,
    step: &Step,
    mut scratch: Scratch,
) -> Sampled {
    logits[vocab..].fill(f32::NEG_INFINITY);
    let largest = (kernels.largest)(logits);
    if largest.is_nan() {
        return Sampled::default();
    }
    let (adjusted, weights) = (scratch.take(logits.len()), scratch.take(logits.len()));
    let (choosable, best) = if sample.adjustments.is_empty() && sample.mask.is_none() {
        (&*logits, largest)
    } else {
        adjusted.copy_from_slice(logits);
        adjust(adjusted, sample, step);
        (&*adjusted, (kernels.largest)(adjusted))
    };
    let token = match sample.pick {
        Pick::Given(token) => Some(token as usize),
        _ if best == f32::NEG_INFINITY => None,
        Pick::Greedy => (kernels.find)(choosable, best),
        Pick::Draw(rules) => {
            (kernels.exponentiate)(choosable, best, rules.temperature, weights);
            draw(choosable, weights, &rules, scratch.take(logits.len()))
        }
    };
    let mut sampled = Sampled { token: token.map(|token| token as u32), ..Sampled::default() };
    if let (Some(token), Some(alternatives)) = (token, sample.logprobs) {
        let log_total =
            f64::from((kernels.exponentiate)(logits, largest, 1.0, weights)).ln() as f32;
        let logprob = |token: usize| logits[token] - largest - log_total;
        sampled.logprob = logprob(token);
        let top = &mut [0; MAX_TOP][..usize::from(alternatives).min(vocab)];
        likeliest(&logits[..vocab], top);
        for (slot, &key) in sampled.top.iter_mut().zip(&*top) {
            *slot = (index_of(key) as u32, logprob(index_of(key)));
        }
    }
    sampled
}

fn adjust(logits: &mut [f32], sample: &Sample, step: &Step) {
    for change in
        &step.adjustments[sample.adjustments.start as usize..sample.adjustments.end as usize]
    {
        let logit = &mut logits[change.token as usize];
        if logit.is_finite() {
            let penalised =
                if *logit > 0.0 { *logit / change.repetition } else { *logit * change.repetition };
            *logit = (penalised + change.add).clamp(f32::MIN, f32::MAX);
        }
    }
    let Some(mask) = sample.mask else { return };
    let chunks = logits.as_chunks_mut::<32>().0;
    let mask = &step.masks[mask as usize * chunks.len()..];
    for (chunk, word) in chunks.iter_mut().zip(mask) {
        for (bit, logit) in chunk.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

/// Fills `top`, which starts as zeros, with the keys of the largest logits, the largest first.
fn likeliest(logits: &[f32], top: &mut [u64]) {
    let Some(last) = top.len().checked_sub(1) else { return };
    let mut floor = f32::NEG_INFINITY;
    for (token, &logit) in logits.iter().enumerate() {
        if logit > floor || token <= last {
            let key = ranked(logit, token);
            let place = top.partition_point(|&other| other > key);
            top.copy_within(place..last, place + 1);
            top[place] = key;
            if token >= last {
                floor = logits[index_of(top[last])];
            }
        }
    }
}

/// `exponentials` are the weights as fractions of the largest.
fn draw(logits: &[f32], exponentials: &[f32], rules: &Draw, keys: &mut [u64]) -> Option<usize> {
    let weight = |token: usize| u64::from((exponentials[token] * FULL_WEIGHT) as u32);
    let top_k = Some(rules.top_k as usize).filter(|&k| k > 0 && k < logits.len());
    if top_k.is_none() && rules.top_p >= 1.0 {
        return pick(0..logits.len(), weight, rules);
    }
    // Tokens below `least` cannot be in the nucleus: together they weigh less than it leaves out.
    let mut total: u64 = (0..logits.len()).map(weight).sum();
    let left_out =
        if top_k.is_some() { 0.0 } else { total as f64 * (1.0 - f64::from(rules.top_p)) };
    let least = ((left_out / logits.len() as f64) as u64).max(1);
    let mut count = 0;
    for token in (0..logits.len()).filter(|&token| weight(token) >= least) {
        keys[count] = ranked(logits[token], token);
        count += 1;
    }
    let kept = best(&mut keys[..count], top_k.unwrap_or(count));
    if top_k.is_some() {
        total = kept.iter().map(|&key| weight(index_of(key))).sum();
    }
    kept.sort_unstable_by(|a, b| b.cmp(a));
    let (needed, mut sum) = (total as f64 * f64::from(rules.top_p), 0);
    let last = kept.iter().position(|&key| {
        sum += weight(index_of(key));
        sum as f64 >= needed
    })?;
    let nucleus = &mut kept[..=last];
    nucleus.sort_unstable_by_key(|&key| index_of(key));
    pick(nucleus.iter().map(|&key| index_of(key)), weight, rules)
}

/// The last two rules, over `tokens` in ascending order.
fn pick(
    tokens: impl Iterator<Item = usize> + Clone,
    weight: impl Fn(usize) -> u64,
    rules: &Draw,
) -> Option<usize> {
    let least = (f64::from(rules.min_p) * f64::from(FULL_WEIGHT)).ceil() as u64;
    let weight = |token| Some(weight(token)).filter(|&weight| weight >= least).unwrap_or(0);
    let total: u64 = tokens.clone().map(weight).sum();
    let (target, mut sum) = (((u128::from(total) * u128::from(rules.uniform)) >> 32) as u64, 0);
    tokens.into_iter().find(|&token| {
        sum += weight(token);
        sum > target
    })
}
