//! The sampler against the engine's plain one.

use plimsoll_cuda_program::{Count, Format, Values};
use plimsoll_engine::backend::{Depth, Fault};
use plimsoll_engine::sampling::plain;
use plimsoll_engine::step::{Adjustment, Draw, MAX_TOP, Pick, Sample, StepOutput};

use super::bench::{Comparison, Trial, to_bytes, unless};
use super::linear::plain_sample;
use crate::device::Counts;
use crate::encode::decode;

/// Eight cases cover every path; the longer self-test draws more of them.
const KINDS: usize = 8;

/// A few dozen likely tokens, many of them tied, over a long tail. Were the weights spread evenly,
/// the last bit of an exponential could move a draw to the next token.
fn logits(trial: &mut Trial, stride: u64, kind: usize) -> Vec<f32> {
    let vocab = u64::from(trial.program().vocab);
    let mut logits: Vec<f32> =
        trial.bench.noise(stride, Format::F32).iter().map(|x| x - 16.0).collect();
    for _ in 0..40 {
        logits[trial.bench.below(vocab) as usize] = trial.bench.below(12) as f32 / 4.0;
    }
    logits[trial.bench.below(vocab) as usize] =
        if kind == 7 { f32::NAN } else { f32::NEG_INFINITY };
    logits
}

fn add_sample(trial: &mut Trial, row: usize, kind: usize, logits: &[f32]) {
    let vocab = trial.program().vocab;
    let uniform = trial.bench.below(1 << 32) as u32;
    let draw =
        |top_k, top_p, min_p| Pick::Draw(Draw { temperature: 0.9, top_k, top_p, min_p, uniform });
    let (pick, logprobs) = match kind {
        0 => (Pick::Given(vocab / 2), Some(1)),
        1 => (Pick::Greedy, Some(MAX_TOP as u8)),
        2 => (draw(0, 1.0, 0.0), None),
        3 => (draw(7, 1.0, 0.0), Some(0)),
        4 => (draw(0, 0.61, 0.0), Some(5)),
        5 => (draw(30, 0.93, 0.11), Some(3)),
        _ => (Pick::Greedy, None),
    };
    let mut sample = Sample { pick, logprobs, ..plain_sample(trial, row) };
    if kind == 5 || kind == 6 {
        let (step, words) = (&mut trial.step, vocab.div_ceil(32));
        sample.mask = Some(step.masks.len() as u32 / words);
        step.masks.extend((0..words).map(|_| trial.bench.below(1 << 32) as u32));
        sample.adjustments.start = step.adjustments.len() as u32;
        let changed = (0..vocab).filter(|&token| token % 2 == 0 && logits[token as usize] > -14.1);
        step.adjustments.extend(changed.map(|token| Adjustment {
            token,
            repetition: 1.3,
            add: 0.4,
        }));
        sample.adjustments.end = step.adjustments.len() as u32;
    }
    trial.step.samples.push(sample);
}

pub fn sample(trial: &mut Trial, values: &Values) -> Result<f64, Fault> {
    let program = trial.program();
    let rounds = if trial.bench.depth == Depth::Full { 4 } else { 1 };
    let kinds: Vec<usize> = (0..rounds * KINDS).map(|case| case % KINDS).collect();
    let (mut comparison, mut right) = (Comparison::default(), true);
    for kinds in kinds.chunks(trial.size.min(trial.bench.pool.pages as u32) as usize) {
        trial.plan(&vec![(0, 1); kinds.len()])?;
        let rows: Vec<_> = kinds.iter().map(|&kind| logits(trial, values.stride, kind)).collect();
        (0..kinds.len()).for_each(|row| add_sample(trial, row, kinds[row], &rows[row]));
        trial.begin()?;
        trial.device.scratch.write(values.offset, &to_bytes(Format::F32, &rows.concat()))?;
        trial.run()?;

        let (buffers, mut counts, mut output) =
            (&program.buffers, Counts::default(), StepOutput::default());
        counts.0[Count::Samples as usize] = kinds.len() as u32;
        let words = trial.read_words(buffers.results, (buffers.bad - buffers.results) / 4)?;
        decode(&words, program, counts, &mut output);
        let slots = trial.read_words(buffers.slots, kinds.len() as u64)?;
        for (row, (found, sample)) in output.samples.iter().zip(&trial.step.samples).enumerate() {
            let wanted = plain(&rows[row][..program.vocab as usize], sample, &trial.step);
            right &= found.token == wanted.token
                && found.top.map(|top| top.0) == wanted.top.map(|top| top.0);
            right &=
                matches!(sample.pick, Pick::Given(_)) || slots[row] == wanted.token.unwrap_or(0);
            let logprobs =
                found.top.iter().zip(wanted.top).map(|(found, wanted)| (found.1, wanted.1));
            for (found, wanted) in logprobs.chain([(found.logprob, wanted.logprob)]) {
                comparison.push(found.max(-1e3), wanted.max(-1e3));
                right &= !found.is_nan();
            }
        }
    }
    Ok(comparison.error().max(unless(right)))
}
