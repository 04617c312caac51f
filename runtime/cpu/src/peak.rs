//! What these threads can do at best: the limits that `bench` sets its speeds beside.

use std::hint::black_box;
use std::time::{Duration, Instant};

use plimsoll_capacity::cpu::{LINE, PANEL, TILE_ROWS};
use plimsoll_engine::backend::Peak;

use crate::isa::prefetch;
use crate::kernels::{Ahead, Product};
use crate::memory::{Region, Rows};
use crate::packed::sides;
use crate::pass::Machine;

/// How long each limit is tried for. On a shared host, a short trial can fall wholly within a
/// neighbour's burst, and give a limit that the engine then exceeds.
const TRIAL: Duration = Duration::from_secs(2);

/// The best rate of as many tries at `amount` of work as start within `time`.
fn best_rate(amount: usize, time: Duration, work: impl Fn()) -> f64 {
    let (began, mut best) = (Instant::now(), 0f64);
    loop {
        let start = Instant::now();
        work();
        best = best.max(amount as f64 / start.elapsed().as_secs_f64());
        if began.elapsed() >= time {
            return best;
        }
    }
}

/// `filled` is how many bytes of `weights` hold any.
pub fn measure(machine: &Machine, weights: &Region, filled: usize) -> Peak {
    Peak {
        bytes_per_second: bandwidth(machine, weights, filled),
        flops_per_second: arithmetic(machine),
        weight_share: filled as f64 / weights.bytes() as f64,
    }
}

/// Touches every cache line of the weights, with the best of several prefetch distances.
fn bandwidth(machine: &Machine, weights: &Region, filled: usize) -> f64 {
    let parts = 8 * machine.threads.count();
    let size = filled / parts / LINE * LINE;
    let rows = Rows { start: weights.start(), stride: size, width: size };
    let distances = [0, 4 << 10, 16 << 10, 64 << 10];
    let rate = |distance: usize| {
        best_rate(parts * size, TRIAL / distances.len() as u32, || {
            machine.threads.run(parts, &|_, part| {
                let mut sum = 0;
                for offset in (0..size).step_by(LINE) {
                    prefetch(rows.at(part, offset + distance));
                    // SAFETY: the byte is inside the weights, which nothing writes.
                    sum ^= unsafe { *rows.at(part, offset) };
                }
                black_box(sum);
            });
        })
    };
    distances.map(rate).into_iter().fold(0.0, f64::max)
}

/// Full tiles on operands that stay in the first-level cache.
fn arithmetic(machine: &Machine) -> f64 {
    const ROWS: usize = 2 * TILE_ROWS;
    const DEPTH: usize = 96;
    const REPEATS: usize = 8_000;
    #[repr(align(64))]
    struct Panels([u32; 2 * PANEL * DEPTH]);

    let (kernels, threads) = (&machine.kernels, machine.threads.count());
    let inputs = DEPTH * 4 / kernels.precision.bytes();
    best_rate(threads * REPEATS * 2 * ROWS * inputs * 2 * PANEL, TRIAL, || {
        machine.threads.run(threads, &|_, _| {
            let (mut left, mut out) = ([0; ROWS * DEPTH], [0.0; ROWS * 2 * PANEL]);
            let panels = Panels([0; 2 * PANEL * DEPTH]);
            let sides = sides(Rows::over(&mut left, DEPTH), Rows::over(&mut out, 2 * PANEL));
            let right = panels.0.as_ptr().cast();
            let job = Product {
                sides,
                rows: ROWS,
                inputs,
                right,
                panels: 2,
                ahead: Ahead { start: right, bytes: 0 },
            };
            // SAFETY: the three buffers have the job's sizes.
            (0..REPEATS).for_each(|_| unsafe { (kernels.multiply)(black_box(&job)) });
        });
    })
}
