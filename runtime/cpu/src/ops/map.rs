//! A function of one row that no matmul has taken in.

use super::input::Gain;
use super::{Norm, Op};
use crate::ir::plain::formulas::sigmoid;
use crate::loader::Vector;
use crate::memory::Rows;
use crate::pass::Pass;
use crate::{Activation, At, Error, Loader, ir};

/// Generated code gives it with tensors and places, which loading resolves.
pub enum Function<N = Norm, V = At, S = ir::Vector> {
    Copy,
    Normalise(N),
    Gate { by: Activation, up: V, is_narrow: bool },
    Add(V),
    Weigh(V),
    Scale(S),
}

/// Where a result goes.
pub enum Out {
    /// A value at the precision.
    Narrow(At),
    /// An f32 value.
    Store(At),
    /// It is added to an f32 value.
    Add(At),
}

pub struct Map<const WIDTH: usize> {
    input: Rows<f32>,
    function: Function<Gain, Rows<f32>, Vector>,
    out: Out,
    words: Rows<u32>,
}

impl<const WIDTH: usize> Map<WIDTH> {
    pub fn load(loader: &mut Loader, input: At, function: Function, out: Out) -> Result<(), Error> {
        let function = match function {
            Function::Copy => Function::Copy,
            Function::Normalise(norm) => Function::Normalise(norm.load(loader)?),
            Function::Gate { by, up, is_narrow } => {
                let words = if is_narrow { WIDTH / 2 } else { WIDTH };
                Function::Gate { by, up: loader.value(up, words)?, is_narrow }
            }
            Function::Add(other) => Function::Add(loader.value(other, WIDTH)?),
            Function::Weigh(by) => Function::Weigh(loader.value(by, 1)?),
            Function::Scale(by) => Function::Scale(loader.vector(&[by])?),
        };
        let words = match out {
            Out::Narrow(at) => loader.words(at, WIDTH)?,
            Out::Store(at) | Out::Add(at) => loader.value(at, WIDTH)?,
        };
        loader.push(Self { input: loader.value(input, WIDTH)?, function, out, words });
        Ok(())
    }
}

fn scale(values: &mut [f32], by: f32) {
    values.iter_mut().for_each(|value| *value *= by);
}

impl<const WIDTH: usize> Op for Map<WIDTH> {
    fn run(&self, pass: &Pass) {
        pass.each_row(pass.rows.clone(), |mut scratch, row| {
            let values = scratch.take(WIDTH);
            // SAFETY: the row is this call's, and the inputs are used before the output is taken.
            let (read, kernels) = (|rows: &Rows<f32>| unsafe { rows.read(row) }, pass.kernels);
            values.copy_from_slice(read(&self.input));
            match &self.function {
                Function::Copy => {}
                Function::Normalise(gain) => values
                    .chunks_mut(gain.gain.values().len())
                    .for_each(|run| gain.apply(pass, run)),
                Function::Gate { by, up, is_narrow: false } => {
                    (kernels.gate_row)(*by, values, read(up))
                }
                Function::Gate { by, up, is_narrow: true } => {
                    let wide = scratch.take::<f32>(WIDTH);
                    for (pair, word) in wide.as_chunks_mut().0.iter_mut().zip(read(up)) {
                        *pair =
                            [word.to_bits() << 16, word.to_bits() & !0xffff].map(f32::from_bits);
                    }
                    (kernels.gate_row)(*by, values, wide)
                }
                Function::Add(other) => (kernels.add_scaled)(values, read(other), 1.0),
                Function::Weigh(by) => scale(values, sigmoid(read(by)[0].into()) as f32),
                Function::Scale(by) => scale(values, by.values()[0]),
            }
            // SAFETY: as above.
            let words = unsafe { self.words.write(row) };
            let pairs = words.iter_mut().zip(&*values);
            match self.out {
                Out::Narrow(_) => (pass.kernels.narrow)(values, words),
                Out::Store(_) => pairs.for_each(|(word, value)| *word = value.to_bits()),
                Out::Add(_) => pairs
                    .for_each(|(word, value)| *word = (f32::from_bits(*word) + value).to_bits()),
            }
        });
    }
}
