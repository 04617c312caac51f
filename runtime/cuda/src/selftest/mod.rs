//! Checks every kernel on the device against a plain twin on the host.
//!
//! Each op runs alone, at its real shape and with its real weights, on random inputs, once for
//! every size of step that picks other kernels. The twin works out a sample of the outputs.

mod attention;
mod bench;
mod experts;
mod invariance;
mod linear;
mod pages;
mod sampler;

use std::collections::BTreeSet;

use bench::{Bench, Trial};
use plimsoll_cuda_program::meaning::Meaning;
use plimsoll_cuda_program::{Count, Format, Op, Program};
use plimsoll_engine::backend::{Check, Depth, Fault, Fill};

use crate::backend::Cuda;
use crate::driver::during;

/// An error is a share of the wanted value's size plus the typical value's. Rounding an output to
/// bf16 alone can cost 0.004; leaving out one chunk of the longest sums costs about 0.05.
const BF16_TOLERANCE: f64 = 0.015;
const F32_TOLERANCE: f64 = 0.0002;

pub fn run(cuda: &mut Cuda, depth: Depth) -> Result<Vec<Check>, Fault> {
    let mut checks = Vec::new();
    let pool = cuda.pool();
    let (program, devices) = (pool.program, pool.devices);
    let mut bench = Bench::new(pool, depth);
    for device in devices {
        let mut record = |name: String, (error, tolerance)| {
            let place = if devices.len() > 1 {
                format!(", on GPU {}", device.stage)
            } else {
                String::new()
            };
            checks.push(Check { kernel: name + &place, error, tolerance });
        };
        let movers = "scrub_pages + transfer_pages";
        record(movers.to_owned(), (pages::moves(&mut bench, device).map_err(during(movers))?, 0.0));
        // Layers of one kind, and even of different kinds, share kernels.
        let mut seen = BTreeSet::new();
        for (section, placement) in device.sections(program) {
            for op in &section.ops {
                let kernels: Vec<usize> = op.launches.iter().map(|launch| launch.kernel).collect();
                if !seen.insert(kernels) {
                    continue;
                }
                for rows in sizes(op, program, depth) {
                    let mut trial = Trial::new(&mut bench, device, placement, op, rows);
                    let outcome = check(&mut trial, &op.meaning).map_err(during(trial.name()))?;
                    record(trial.name(), outcome);
                }
            }
        }
    }
    let used = bench.used();
    if depth == Depth::Full {
        checks.push(invariance::run(cuda, &used).map_err(during("the whole model"))?);
    }
    let fresh: Vec<_> = used.iter().map(|page| bench::with_generation(*page, 0)).collect();
    cuda.pool().scrub(&fresh, Fill::Zero)?;
    cuda.devices.iter().try_for_each(|device| device.gpu.synchronise())?;
    Ok(checks)
}

/// The numbers of rows, or of samples, that between them reach each of `op`'s kernels.
fn sizes(op: &Op, program: &Program, depth: Depth) -> BTreeSet<u32> {
    let mut sizes = BTreeSet::new();
    for launch in &op.launches {
        let (first, last) = (*launch.when.start(), *launch.when.end());
        let (size, most) = match (launch.count, &op.meaning) {
            // The indexer's passes repeat the same kernels: two passes show that they join up.
            (_, Meaning::Select(_)) if sizes.len() >= if depth == Depth::Full { 3 } else { 2 } => {
                break;
            }
            (_, Meaning::Sample { .. } | Meaning::CheckStamps) => (3, program.batch),
            (Count::Splits, _) => (1, 1),
            (Count::Tiles, _) => (36, program.chunk),
            (Count::Samples | Count::Spans, _) => (first + 2, program.batch),
            (Count::Rows, _) => (first + 2, program.chunk),
        };
        sizes.insert(size.min(last).min(most));
        // Just past its threshold, a kernel's blocks are nearly empty. This fills one.
        if depth == Depth::Full && (5..=9).contains(&first) {
            sizes.insert(32.min(last).min(most));
        }
    }
    sizes
}

/// The op's error, and its tolerance.
fn check(trial: &mut Trial, meaning: &Meaning) -> Result<(f64, f64), Fault> {
    let exact = trial.program().precision == Format::F32;
    let rounded = if exact { F32_TOLERANCE } else { BF16_TOLERANCE };
    Ok(match meaning {
        Meaning::CheckStamps => (pages::stamps(trial)?, 0.0),
        Meaning::Angles { rope, out } => (attention::angles(trial, rope, out)?, F32_TOLERANCE),
        Meaning::Embed { table, out } => (linear::embed(trial, table, out)?, 0.0),
        Meaning::Linear(op) => (linear::linear(trial, op)?, rounded),
        Meaning::PerHead { input, matrix, rope, out } => {
            (linear::per_head(trial, input, matrix, rope.as_ref(), out)?, rounded)
        }
        Meaning::Attention(op) => (attention::attention(trial, op)?, rounded),
        Meaning::StoreRow(op) => (attention::store_row(trial, op)?, rounded),
        Meaning::Select(op) => (attention::select(trial, op)?, rounded),
        Meaning::Route(op) => (experts::route(trial, op)?, F32_TOLERANCE),
        Meaning::ExpertsUp { input, matrix, out, .. } => {
            (experts::up(trial, input, matrix, out)?, rounded)
        }
        Meaning::ExpertsDown { input, matrix, residual, .. } => {
            (experts::down(trial, input, matrix, residual)?, rounded)
        }
        Meaning::Sample { logits } => (sampler::sample(trial, logits)?, F32_TOLERANCE),
    })
}
