//! Routed experts. A step's choices are grouped by expert, so that each expert's weights are read
//! once. A choice's number is `row * ACTIVE + rank`.

use std::ops::Range;

use plimsoll_cpu_layout::{PANEL, ROW_BLOCK};

use super::input::Left;
use super::linear::load_gated;
use super::{Input, Op};
use crate::loader::Vector;
use crate::memory::{Rows, Scratch};
use crate::packed::{Packed, Unit, sides};
use crate::pass::Pass;
use crate::{Activation, At, Error, Loader, ir};

/// Takes a choice, some panels and their sums.
type Finish<'a> = dyn Fn(usize, Range<usize>, &[f32]) + Sync + 'a;

/// Each expert's matrix, and the step's choices.
struct Grouped {
    experts: Vec<Packed>,
    /// For each expert: none, or one for each of the projections whose panels alternate.
    biases: Vec<Vec<Vector>>,
    choices: Rows<u32>,
}

impl Grouped {
    fn load(
        loader: &mut Loader,
        count: usize,
        choices: Rows<u32>,
        biases: &[ir::Vector],
        pack: impl Fn(&mut Loader) -> Result<Packed, Error>,
    ) -> Result<Grouped, Error> {
        let one = |expert| {
            loader.expert = expert;
            let own = biases.iter().map(|bias| loader.vector(std::slice::from_ref(bias)));
            let own = own.collect::<Result<Vec<_>, _>>()?;
            Ok((pack(loader)?, own))
        };
        let (experts, biases) = (0..count).map(one).collect::<Result<_, Error>>()?;
        Ok(Grouped { experts, biases, choices })
    }

    /// Multiplies each choice's input by its expert, two panels at a time, and gives
    /// `finish(choice, panels, sums)` each result. No two calls have the same choice and panels.
    fn multiply(
        &self,
        pass: &Pass,
        shared: &mut Scratch,
        input: &(dyn Fn(usize) -> (Rows<u32>, usize) + Sync),
        finish: &Finish,
    ) {
        let (active, count) = (self.choices.width, self.experts.len());
        let numbers = pass.rows.start * active..pass.rows.end * active;
        // SAFETY: a row of the step, which an earlier op wrote.
        let expert =
            |choice: usize| unsafe { self.choices.read(choice / active) }[choice % active] as usize;
        let order = shared.take::<u32>(numbers.len());
        order.iter_mut().zip(numbers).for_each(|(slot, choice)| *slot = choice as u32);
        order.sort_unstable_by_key(|&choice| (expert(choice as usize), choice));
        // Where each expert that was chosen starts in `order`, and where the last one ends.
        let (starts, mut used) = (shared.take::<u32>(count + 1), 0);
        starts[0] = 0;
        for run in order.chunk_by(|&a, &b| expert(a as usize) == expert(b as usize)) {
            starts[used + 1] = starts[used] + run.len() as u32;
            used += 1;
        }

        let Packed { count: panels, inputs, .. } = self.experts[0];
        let (units, words) = (panels.div_ceil(2), pass.kernels.precision.words(inputs));
        let item = |index: usize| {
            let choices =
                &order[starts[index / units] as usize..starts[index / units + 1] as usize];
            let first = index % units * 2;
            (&self.experts[expert(choices[0] as usize)], choices, first..panels.min(first + 2))
        };
        pass.parallel(used * units, |mut lane, index| {
            let (matrix, choices, panels) = item(index);
            let (next, _, next_panels) = item((index + 1) % (used * units));
            let again = choices.len() <= ROW_BLOCK
                && lane.runner.previous.is_some_and(|previous| previous / units == index / units);
            for choices in choices.chunks(ROW_BLOCK) {
                let (mut scratch, width) = (lane.scratch.borrow(), panels.len() * PANEL);
                let left = scratch.take(choices.len() * words);
                let sums = &mut scratch.take(choices.len() * 2 * PANEL)[..choices.len() * width];
                for (&choice, to) in choices.iter().zip(left.chunks_exact_mut(words)) {
                    let (rows, row) = input(choice as usize);
                    // SAFETY: a row of the step, which this job does not write.
                    to.copy_from_slice(unsafe { rows.read(row) });
                }
                let sides = sides(Rows::over(left, words), Rows::over(sums, width));
                let ahead = next.ahead(next_panels.clone());
                let unit = Unit { rows: 0..choices.len(), panels: panels.clone(), ahead, again };
                // SAFETY: both sides were just taken, at these sizes.
                unsafe { matrix.multiply(pass.kernels, scratch, sides, &unit) };
                let biases = &self.biases[expert(choices[0] as usize)];
                for (&choice, sums) in choices.iter().zip(sums.chunks_exact_mut(width)) {
                    let biased = panels.clone().zip(sums.chunks_exact_mut(PANEL));
                    for (panel, sums) in biased.filter(|_| !biases.is_empty()) {
                        let bias = biases[panel % biases.len()].values();
                        (pass.kernels.add_scaled)(sums, &bias[panel / biases.len() * PANEL..], 1.0);
                    }
                    finish(choice as usize, panels.clone(), sums);
                }
            }
        });
    }
}

/// `activation.gate(gate, up)` of each row's chosen experts.
pub struct ExpertsUp<
    const HIDDEN: usize,
    const WIDTH: usize,
    const COUNT: usize,
    const ACTIVE: usize,
> {
    left: Left,
    grouped: Grouped,
    activation: Activation,
    out: Rows<u32>,
}

impl<const HIDDEN: usize, const WIDTH: usize, const COUNT: usize, const ACTIVE: usize>
    ExpertsUp<HIDDEN, WIDTH, COUNT, ACTIVE>
{
    pub fn load(
        loader: &mut Loader,
        input: Input,
        matrices: [ir::Matrix; 2],
        biases: &[ir::Vector],
        activation: Activation,
        [choices, out]: [At; 2],
    ) -> Result<(), Error> {
        let left = input.load(loader, HIDDEN)?;
        let choices = loader.value(choices, ACTIVE)?;
        let grouped =
            Grouped::load(loader, COUNT, choices, biases, |loader| load_gated(loader, &matrices))?;
        let out = loader.words(out, ACTIVE * WIDTH)?;
        loader.push(Self { left, grouped, activation, out });
        Ok(())
    }
}

impl<const HIDDEN: usize, const WIDTH: usize, const COUNT: usize, const ACTIVE: usize> Op
    for ExpertsUp<HIDDEN, WIDTH, COUNT, ACTIVE>
{
    fn run(&self, pass: &Pass) {
        // SAFETY: once in this op.
        let mut shared = unsafe { pass.shared() };
        let left = self.left.prepare(pass, &mut shared);
        self.grouped.multiply(
            pass,
            &mut shared,
            &|choice| (left, choice / ACTIVE),
            &|choice, panels, sums| {
                let column = pass
                    .kernels
                    .precision
                    .words(choice % ACTIVE * WIDTH + panels.start / 2 * PANEL);
                // SAFETY: `sums` is one row, and these columns of this choice are this call's.
                unsafe {
                    (pass.kernels.gate)(
                        self.activation,
                        sums,
                        self.out.at(choice / ACTIVE, column),
                        0,
                    )
                };
            },
        );
    }
}

/// Projects each choice down, then sums a row's choices in their order.
pub struct ExpertsDown<
    const HIDDEN: usize,
    const WIDTH: usize,
    const COUNT: usize,
    const ACTIVE: usize,
> {
    input: Rows<u32>,
    grouped: Grouped,
    weights: Rows<f32>,
    parts: Rows<f32>,
    out: Rows<f32>,
    /// Whether the sum starts from what `out` holds.
    adds: bool,
}

impl<const HIDDEN: usize, const WIDTH: usize, const COUNT: usize, const ACTIVE: usize>
    ExpertsDown<HIDDEN, WIDTH, COUNT, ACTIVE>
{
    pub fn load(
        loader: &mut Loader,
        down: ir::Matrix,
        bias: &[ir::Vector],
        [input, choices, weights, parts, out]: [At; 5],
        adds: bool,
    ) -> Result<(), Error> {
        let choices = loader.value(choices, ACTIVE)?;
        let grouped = Grouped::load(loader, COUNT, choices, bias, |loader| {
            loader.stack(std::slice::from_ref(&down))
        })?;
        let op = Self {
            input: loader.words(input, ACTIVE * WIDTH)?,
            grouped,
            weights: loader.value(weights, ACTIVE)?,
            parts: loader.value(parts, ACTIVE * HIDDEN)?,
            out: loader.value(out, HIDDEN)?,
            adds,
        };
        loader.push(op);
        Ok(())
    }
}

impl<const HIDDEN: usize, const WIDTH: usize, const COUNT: usize, const ACTIVE: usize> Op
    for ExpertsDown<HIDDEN, WIDTH, COUNT, ACTIVE>
{
    fn run(&self, pass: &Pass) {
        let words = pass.kernels.precision.words(WIDTH);
        let input = |choice: usize| (self.input.columns(choice % ACTIVE, words), choice / ACTIVE);
        // SAFETY: once in this op.
        self.grouped.multiply(
            pass,
            &mut unsafe { pass.shared() },
            &input,
            &|choice, panels, sums| {
                let to =
                    self.parts.at(choice / ACTIVE, choice % ACTIVE * HIDDEN + panels.start * PANEL);
                // SAFETY: these columns of this choice are this call's.
                unsafe { to.copy_from_nonoverlapping(sums.as_ptr(), sums.len()) };
            },
        );
        pass.each_row(pass.rows.clone(), |_, row| {
            // SAFETY: the row is this call's.
            let (parts, weights, out) =
                unsafe { (self.parts.read(row), self.weights.read(row), self.out.write(row)) };
            if !self.adds {
                out.fill(0.0);
            }
            for (part, &weight) in parts.chunks_exact(HIDDEN).zip(weights) {
                (pass.kernels.add_scaled)(out, part, weight);
            }
        });
    }
}
