//! Loads the weights: threads pack matrices into pinned memory and copy them to the devices.

use std::sync::Mutex;
use std::thread;

use plimsoll_checkpoint::Weights;
use plimsoll_cuda_program::{Matrix, Program, Weight};

use crate::Error;
use crate::device::{Device, Placement};
use crate::driver::Pinned;
use crate::pack;

/// The bytes that a thread packs between copies, unless one strip is larger.
const PIECE_BYTES: u64 = 8 << 20;

/// More threads than this only wait for the bus.
const MOST_THREADS: usize = 16;

/// One matrix of one layer, and of one expert or head.
struct Job<'a> {
    device: &'a Device,
    placement: &'a Placement,
    matrix: &'a Matrix,
    index: u64,
}

pub fn little_endian(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Fills every device's weight buffer.
pub fn all(
    program: &Program,
    devices: &[Device],
    weights: &Weights,
    threads: Option<usize>,
) -> Result<(), Error> {
    let mut jobs = Vec::new();
    for device in devices {
        for (section, placement) in device.sections(program) {
            for weight in &section.weights {
                let (address, values) = match weight {
                    Weight::Constant(address, values) => (*address, values.clone()),
                    Weight::Vector(vector) => {
                        (vector.address, pack::vector(vector, weights, placement.layer)?)
                    }
                    Weight::Matrix(matrix) => {
                        let job = |index| Job { device, placement, matrix, index };
                        jobs.extend((0..matrix.count).map(job));
                        continue;
                    }
                };
                device.weights.write(placement.offset(address), &little_endian(&values))?;
            }
        }
    }
    // Threads take from the end: the largest first, so that none is left to finish alone.
    jobs.reverse();
    jobs.sort_by_key(|job| job.matrix.bytes_each());
    let piece = |job: &Job| job.matrix.bytes_each().min(PIECE_BYTES).max(job.matrix.strip_bytes());
    let piece_bytes = jobs.iter().map(piece).max().unwrap_or(PIECE_BYTES);

    let jobs = Mutex::new(jobs);
    let queue = || jobs.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let work = || {
        let mut staging = Pinned::new(&devices[0].gpu, piece_bytes)?;
        loop {
            let Some(job) = queue().pop() else { return Ok(()) };
            job.run(weights, staging.bytes()).inspect_err(|_| queue().clear())?;
        }
    };
    let threads = threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
    thread::scope(|scope| {
        // This thread works too, so the load succeeds even if no other can be started.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..threads.min(MOST_THREADS)).filter_map(spawn).collect();
        helpers.into_iter().fold(work(), |result, helper| {
            result.and(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

impl Job<'_> {
    fn run(&self, weights: &Weights, staging: &mut [u8]) -> Result<(), Error> {
        let Job { device, placement, matrix, index } = *self;
        let source = pack::Source::open(matrix, index, weights, placement.layer)?;
        let start = placement.offset(matrix.address) + index * matrix.bytes_each();
        let (strips, strip_bytes) = (matrix.strips(), matrix.strip_bytes());
        let at_once = staging.len() as u64 / strip_bytes;
        let mut scales = Vec::new();
        for first in (0..strips).step_by(at_once as usize) {
            let piece = &mut staging[..(at_once.min(strips - first) * strip_bytes) as usize];
            source.pack(first, piece, &mut scales)?;
            device.weights.write(start + first * strip_bytes, piece)?;
        }
        if !scales.is_empty() {
            device.weights.write(start + strips * strip_bytes, &scales)?;
        }
        Ok(())
    }
}
