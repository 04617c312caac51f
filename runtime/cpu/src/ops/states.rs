//! The ops that carry a state through a span's rows, a token at a time, so that no bit depends on
//! where a step ends. An item has its own columns of one span's state.

use std::sync::Arc;

use plimsoll_cpu_layout::{CHANNELS, PANEL};

use super::Op;
use crate::ir::plain::formulas::sigmoid;
use crate::kernels::Token;
use crate::loader::Vector;
use crate::memory::Rows;
use crate::pass::Pass;
use crate::states::{Course, States};
use crate::{At, Error, Loader, ir};

/// Some columns of a state's rows, which are `stride` apart, held together in `own`.
struct Columns<'a> {
    own: &'a mut [f32],
    first: usize,
    width: usize,
    stride: usize,
}

impl Columns<'_> {
    /// # Safety
    /// The columns are inside the state, and nothing writes them meanwhile.
    unsafe fn read(&mut self, course: Course) {
        let Some(from) = course.from else { return self.own.fill(0.0) };
        for (row, own) in self.own.chunks_exact_mut(self.width).enumerate() {
            // SAFETY: the caller's contract.
            unsafe {
                from.add(self.first + row * self.stride).copy_to(own.as_mut_ptr(), own.len())
            };
        }
    }

    /// # Safety
    /// The columns are inside the state, and nothing else uses them meanwhile.
    unsafe fn write(&self, course: Course) {
        for (row, own) in self.own.chunks_exact(self.width).enumerate() {
            // SAFETY: the caller's contract.
            unsafe {
                course.to.add(self.first + row * self.stride).copy_from(own.as_ptr(), own.len())
            };
        }
    }
}

/// A span's rows, and the columns of `out` that an item writes. They are zeroed if the span has failed.
///
/// # Safety
/// Those columns of those rows are the caller's.
unsafe fn begin(
    pass: &Pass,
    span: usize,
    states: &States,
    out: Rows<f32>,
) -> Option<(Course, std::ops::Range<usize>)> {
    let rows = &pass.step.spans[span].rows;
    let (course, rows) = (pass.course(span, states), rows.start as usize..rows.end as usize);
    if course.is_none() {
        // SAFETY: the caller's contract.
        rows.clone().for_each(|row| unsafe { out.write(row) }.fill(0.0));
    }
    Some((course?, rows))
}

pub struct Convolve<const WIDTH: usize, const TAPS: usize> {
    /// `[TAPS][WIDTH]`.
    weights: Vector,
    input: Rows<f32>,
    out: Rows<f32>,
    states: Arc<States>,
}

impl<const WIDTH: usize, const TAPS: usize> Convolve<WIDTH, TAPS> {
    pub fn load(
        loader: &mut Loader,
        taps: [ir::Vector; TAPS],
        [input, out]: [At; 2],
        store: usize,
    ) -> Result<(), Error> {
        let op = Self {
            weights: loader.vector(&taps)?,
            input: loader.value(input, WIDTH)?,
            out: loader.value(out, WIDTH)?,
            states: loader.states(store, (TAPS - 1) * WIDTH)?,
        };
        loader.push(op);
        Ok(())
    }
}

impl<const WIDTH: usize, const TAPS: usize> Op for Convolve<WIDTH, TAPS> {
    fn run(&self, pass: &Pass) {
        pass.claim_states(&self.states);
        let parts = WIDTH.div_ceil(CHANNELS);
        pass.parallel(pass.step.spans.len() * parts, |mut lane, item| {
            let first = item % parts * CHANNELS;
            let width = CHANNELS.min(WIDTH - first);
            let [input, out] =
                [self.input, self.out].map(|all| Rows { start: all.at(0, first), width, ..all });
            let mut past =
                Columns { own: lane.scratch.take((TAPS - 1) * width), first, width, stride: WIDTH };
            // SAFETY: these channels of this span, in its state and in its rows, are this item's.
            unsafe {
                let Some((course, rows)) = begin(pass, item / parts, &self.states, out) else {
                    return;
                };
                past.read(course);
                for row in rows.clone() {
                    // Counted from the oldest input that the state has.
                    let taken = |at: usize| match at.checked_sub(TAPS - 1) {
                        Some(within) => input.read(rows.start + within),
                        None => &past.own[at * width..][..width],
                    };
                    let weights =
                        |tap: usize| &self.weights.values()[tap * WIDTH + first..][..width];
                    let taps: [_; TAPS] =
                        std::array::from_fn(|tap| [taken(row - rows.start + tap), weights(tap)]);
                    (pass.kernels.convolve)(&taps, out.write(row));
                }
                for row in rows.start.max(rows.end.saturating_sub(TAPS - 1))..rows.end {
                    past.own.copy_within(width.., 0);
                    past.own[(TAPS - 2) * width..].copy_from_slice(input.read(row));
                }
                past.write(course);
            }
        });
    }
}

pub struct Delta<const KEY_HEADS: usize, const HEADS: usize, const KEY_DIM: usize, const DIM: usize>
{
    rates: Vector,
    step_biases: Vector,
    input: Rows<f32>,
    steps: Rows<f32>,
    strengths: Rows<f32>,
    out: Rows<f32>,
    states: Arc<States>,
}

impl<const KEY_HEADS: usize, const HEADS: usize, const KEY_DIM: usize, const DIM: usize>
    Delta<KEY_HEADS, HEADS, KEY_DIM, DIM>
{
    pub fn load(
        loader: &mut Loader,
        [rates, step_biases]: [ir::Vector; 2],
        [input, steps, strengths, out]: [At; 4],
        store: usize,
    ) -> Result<(), Error> {
        let op = Self {
            rates: loader.vector(&[rates])?,
            step_biases: loader.vector(&[step_biases])?,
            input: loader.value(input, 2 * KEY_HEADS * KEY_DIM + HEADS * DIM)?,
            steps: loader.value(steps, HEADS)?,
            strengths: loader.value(strengths, HEADS)?,
            out: loader.value(out, HEADS * DIM)?,
            states: loader.states(store, HEADS * KEY_DIM * DIM)?,
        };
        loader.push(op);
        Ok(())
    }
}

impl<const KEY_HEADS: usize, const HEADS: usize, const KEY_DIM: usize, const DIM: usize> Op
    for Delta<KEY_HEADS, HEADS, KEY_DIM, DIM>
{
    fn run(&self, pass: &Pass) {
        pass.claim_states(&self.states);
        let panels = HEADS * DIM / PANEL;
        pass.parallel(pass.step.spans.len() * panels, |mut lane, item| {
            let (panel, head) = (item % panels, item % panels * PANEL / DIM);
            let (out, shared) = (self.out.columns(panel, PANEL), head / (HEADS / KEY_HEADS));
            let first = head * KEY_DIM * DIM + panel * PANEL % DIM;
            let mut state = Columns {
                own: lane.scratch.take(KEY_DIM * PANEL),
                first,
                width: PANEL,
                stride: DIM,
            };
            // In f64, so that the last bits in which maths libraries differ are rounded away.
            let rate = f64::from(self.rates.values()[head]).exp();
            // SAFETY: these columns of this span, in its state and in its rows, are this item's.
            unsafe {
                let Some((course, rows)) = begin(pass, item / panels, &self.states, out) else {
                    return;
                };
                state.read(course);
                for row in rows {
                    let input = self.input.read(row);
                    let step =
                        f64::from(self.steps.read(row)[head] + self.step_biases.values()[head]);
                    let token = Token {
                        query: &input[shared * KEY_DIM..][..KEY_DIM],
                        key: &input[(KEY_HEADS + shared) * KEY_DIM..][..KEY_DIM],
                        value: &input[2 * KEY_HEADS * KEY_DIM..].as_chunks().0[panel],
                        decay: (-rate * (step.max(0.0) + (-step.abs()).exp().ln_1p())).exp() as f32,
                        strength: sigmoid(self.strengths.read(row)[head].into()) as f32,
                    };
                    (pass.kernels.delta)(
                        state.own,
                        &token,
                        &mut out.write(row).as_chunks_mut().0[0],
                    );
                }
                state.write(course);
            }
        });
    }
}
