//! The whole model, twice: a sequence's bits must depend neither on how its rows are cut into steps,
//! nor on rows that were written and then discarded.

use plimsoll_engine::backend::{Check, Fault};
use plimsoll_engine::step::{MAX_TOP, Pick, Sample, Sampled, StepOutput};
use plimsoll_ir::Keep;

use crate::bench::Bench;
use crate::{sample, unless};

/// The second run's steps, which reach a GPU's graphs and every kernel for a few rows. The first run
/// takes all these rows at once. Together they pass the end of one of its segments of keys.
const CUTS: [usize; 5] = [120, 7, 1, 1, 2];

/// The results for the last of `tokens`, run in steps of at most these sizes; `None` if a stamp
/// failed. Each step but the last also runs up to `wrong` further rows, which the next discards.
pub fn in_pieces(
    bench: &mut Bench,
    tokens: &[u32],
    cuts: &[usize],
    wrong: usize,
) -> Result<Option<Sampled>, Fault> {
    let (planner, most) = (&mut bench.planner, bench.backend.info().limits.rows);
    let held = planner.hold(bench.backend, &[0..tokens.len()], true)?;
    let (mut start, mut discard, mut output) = (0, 0, StepOutput::default());
    for &cut in cuts.iter().cycle() {
        let end = tokens.len().min(start + cut.min(most));
        let reach = (end + wrong)
            .min(start + most)
            .min(end.next_multiple_of(planner.page()))
            .min(tokens.len());
        let mut step = planner.step(&held, &[start..reach]);
        step.tokens[..end - start].copy_from_slice(&tokens[start..end]);
        step.spans[0].discard = std::mem::replace(&mut discard, reach - end) as u32;
        let last = Sample {
            pick: Pick::Greedy,
            logprobs: Some(MAX_TOP as u8),
            ..sample(&step, end - start - 1)
        };
        step.samples.extend((end == tokens.len()).then_some(last));
        bench.backend.submit(&step)?;
        bench.backend.complete(&mut output)?;
        start = end;
        if end == tokens.len() || output.bad_stamps[0] {
            break;
        }
    }
    Ok(output.samples.pop().filter(|sampled| sampled.token.is_some() && !output.bad_stamps[0]))
}

pub fn run(bench: &mut Bench) -> Result<Check, Fault> {
    let planner = &mut bench.planner;
    let length = CUTS.iter().sum::<usize>().min(planner.room());
    let tokens: Vec<u32> = (0..length).map(|_| planner.random.u32(..planner.info.vocab)).collect();
    let whole = in_pieces(bench, &tokens, &[length], 0)?;
    // A state cannot be cut back.
    let (wrong, how) =
        if bench.graph.groups().contains(&Keep::Latest) { (0, "") } else { (3, ", with discards") };
    let cut = in_pieces(bench, &tokens, &CUTS, wrong)?;
    let kernel = format!("the same bits from {length} rows at once and in pieces{how}");
    Ok(Check { kernel, error: unless(whole.is_some() && whole == cut), tolerance: 0.0 })
}
