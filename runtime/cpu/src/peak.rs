//! What these threads can do at best: the limits that `bench` sets its speeds beside.

use std::hint::black_box;
use std::time::Instant;

use plimsoll_capacity::cpu::{LINE, PANEL, TILE_ROWS};
use plimsoll_engine::backend::Peak;

use crate::isa::prefetch;
use crate::kernels::{Ahead, Product};
use crate::memory::{Region, Rows};
use crate::packed::sides;
use crate::pass::Machine;

/// The best rate of several tries at `amount` of work.
fn best_rate(amount: usize, work: impl Fn()) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work();
        amount as f64 / start.elapsed().as_secs_f64()
    };
    (0..8).map(rate).fold(0.0, f64::max)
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
    let rate = |distance: usize| {
        best_rate(parts * size, || {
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
    [0, 4 << 10, 16 << 10, 64 << 10].map(rate).into_iter().fold(0.0, f64::max)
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
    best_rate(threads * REPEATS * 2 * ROWS * inputs * 2 * PANEL, || {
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
