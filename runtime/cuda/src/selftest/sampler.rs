//! The sampler against the engine's plain one.

use plimsoll_cuda_program::Element;
use plimsoll_engine::backend::{Depth, Fault};
use plimsoll_engine::probe::{Probe, Site};
use plimsoll_engine::sampling::plain;
use plimsoll_engine::step::{Adjustment, Draw, MAX_TOP, Pick, Sample, Step, StepOutput};
use plimsoll_selftest::{Comparison, Planner, sample, unless};

use super::words;
use crate::backend::Cuda;
use crate::encode::decode;
use crate::upload::little_endian;

/// Eight cases cover every path; the longer self-test draws more of them.
const KINDS: usize = 8;

/// A few dozen likely tokens, many of them tied, over a long tail. Were the weights spread evenly,
/// the last bit of an exponential could move a draw to the next token.
fn logits(planner: &mut Planner, stride: u64, kind: usize) -> Vec<f32> {
    let noise = planner.noise(stride as usize, Element::F32);
    let mut logits: Vec<f32> = noise.iter().map(|&x| x as f32 - 16.0).collect();
    let (vocab, random) = (planner.info.vocab as usize, &mut planner.random);
    for _ in 0..40 {
        logits[random.usize(..vocab)] = f32::from(random.u8(..12)) / 4.0;
    }
    logits[random.usize(..vocab)] = if kind == 7 { f32::NAN } else { f32::NEG_INFINITY };
    logits
}

fn add_sample(planner: &mut Planner, step: &mut Step, row: usize, kind: usize, logits: &[f32]) {
    let (vocab, uniform) = (planner.info.vocab, planner.random.u32(..));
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
    let mut sample = Sample { pick, logprobs, ..sample(step, row) };
    if kind == 5 || kind == 6 {
        let words = vocab.div_ceil(32);
        sample.mask = Some(step.masks.len() as u32 / words);
        step.masks.extend((0..words).map(|_| planner.random.u32(..)));
        sample.adjustments.start = step.adjustments.len() as u32;
        let changed = (0..vocab).filter(|&token| token % 2 == 0 && logits[token as usize] > -14.1);
        step.adjustments.extend(changed.map(|token| Adjustment {
            token,
            repetition: 1.3,
            add: 0.4,
        }));
        sample.adjustments.end = step.adjustments.len() as u32;
    }
    step.samples.push(sample);
}

pub fn run(cuda: &mut Cuda, planner: &mut Planner, depth: Depth) -> Result<f64, Fault> {
    let rounds = if depth == Depth::Full { 4 } else { 1 };
    let kinds: Vec<usize> = (0..rounds * KINDS).map(|case| case % KINDS).collect();
    let (mut comparison, mut right, values) = (Comparison::default(), true, cuda.program.logits);
    for kinds in kinds.chunks(cuda.info.limits.sequences.min(3)) {
        let spans = vec![0..1; kinds.len()];
        let held = planner.hold(cuda, &spans, true)?;
        let mut step = planner.step(&held, &spans);
        let rows: Vec<_> = kinds.iter().map(|&kind| logits(planner, values.stride, kind)).collect();
        (0..kinds.len())
            .for_each(|row| add_sample(planner, &mut step, row, kinds[row], &rows[row]));
        cuda.begin(Site::Head, &step)?;
        cuda.probed_device().scratch.write(values.offset, &little_endian(&rows.concat()))?;
        cuda.run_op(&cuda.program.head.ops[1], None)?;

        let (buffers, mut output) = (&cuda.program.buffers, StepOutput::default());
        let results = words(
            cuda,
            buffers.results,
            (buffers.bad - buffers.results) as usize / 4 + kinds.len(),
        )?;
        decode(&results, &cuda.program, cuda.probed.1, &mut output);
        let slots = words(cuda, buffers.slots, kinds.len())?;
        for (row, (found, sample)) in output.samples.iter().zip(&step.samples).enumerate() {
            let wanted = plain(&rows[row][..planner.info.vocab as usize], sample, &step);
            right &= found.token == wanted.token
                && found.top.map(|top| top.0) == wanted.top.map(|top| top.0);
            right &=
                matches!(sample.pick, Pick::Given(_)) || slots[row] == wanted.token.unwrap_or(0);
            let logprobs =
                found.top.iter().zip(wanted.top).map(|(found, wanted)| (found.1, wanted.1));
            for (found, wanted) in logprobs.chain([(found.logprob, wanted.logprob)]) {
                comparison.extend(&[found.max(-1e3).into()], &[wanted.max(-1e3).into()]);
                right &= !found.is_nan();
            }
        }
    }
    Ok(comparison.error().max(unless(right)))
}
