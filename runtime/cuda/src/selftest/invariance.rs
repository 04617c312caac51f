//! The whole model, twice: a sequence's bits must not depend on how its rows are cut into steps.

use plimsoll_engine::backend::{Backend, Check, Fault, Fill};
use plimsoll_engine::step::{PageRef, Pick, Sample, Sampled, Span, Step, StepOutput};

use super::bench::{unless, with_generation};
use crate::backend::Cuda;

/// The second run's steps, which reach the graphs and every streaming matmul. The first run takes
/// all these rows at once, through the tiled ones. Together they pass the end of a key segment.
const CUTS: [u32; 5] = [120, 7, 1, 1, 2];

/// The results for the last row of `tokens`, run in steps of at most these sizes.
fn last_row(
    cuda: &mut Cuda,
    pages: &[PageRef],
    tokens: &[u32],
    cuts: &[u32],
) -> Result<Option<Sampled>, Fault> {
    cuda.scrub(pages, Fill::Zero)?;
    let (mut position, mut output) = (0, StepOutput::default());
    let (page, chunk, length) = (cuda.program.page, cuda.program.chunk, tokens.len() as u32);
    for &cut in cuts.iter().cycle() {
        let rows = cut.min(chunk).min(length - position);
        let (end, pick) = (position + rows, Pick::Greedy);
        let sample = Sample {
            row: rows - 1,
            span: 0,
            pick,
            adjustments: 0..0,
            mask: None,
            logprobs: Some(20),
        };
        cuda.submit(&Step {
            tokens: tokens[position as usize..end as usize].to_vec(),
            spans: vec![Span {
                rows: 0..rows,
                position,
                pages: 0..end.div_ceil(page),
                slot: 0,
                carried: false,
            }],
            pages: pages[..end.div_ceil(page) as usize].to_vec(),
            samples: Vec::from_iter((end == length).then_some(sample)),
            ..Step::default()
        })?;
        cuda.complete(&mut output)?;
        position = end;
        if end == length || output.bad_stamps[0] {
            break;
        }
    }
    Ok(output.samples.pop().filter(|sampled| sampled.token.is_some() && !output.bad_stamps[0]))
}

/// `pages` are free for it to use.
pub fn run(cuda: &mut Cuda, pages: &[PageRef]) -> Result<Check, Fault> {
    let program = &cuda.program;
    let room = (pages.len() as u32).saturating_mul(program.page).min(program.context);
    let length = CUTS.iter().sum::<u32>().min(room);
    let tokens: Vec<u32> = (0..length).map(|index| (index * 7919 + 13) % program.vocab).collect();
    let used = pages[..length.div_ceil(program.page) as usize].iter();
    let pages: Vec<_> = used.map(|&page| with_generation(page, u32::MAX)).collect();
    let whole = last_row(cuda, &pages, &tokens, &[length])?;
    let cut = last_row(cuda, &pages, &tokens, &CUTS)?;
    let kernel = format!("the same bits from {length} rows at once and in pieces");
    Ok(Check { kernel, error: unless(whole.is_some() && whole == cut), tolerance: 0.0 })
}
