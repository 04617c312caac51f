//! A function of one row that no matmul has taken in.

use super::input::Gain;
use super::{Norm, Op};
use crate::memory::Rows;
use crate::pass::Pass;
use crate::{Activation, At, Error, Loader};

/// Generated code gives it with a norm's tensor and a value's place, which loading resolves.
pub enum Function<N = Norm, V = At> {
    Copy,
    Normalise(N),
    Gate(Activation, V),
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
    function: Function<Gain, Rows<f32>>,
    out: Out,
    words: Rows<u32>,
}

impl<const WIDTH: usize> Map<WIDTH> {
    pub fn load(loader: &mut Loader, input: At, function: Function, out: Out) -> Result<(), Error> {
        let function = match function {
            Function::Copy => Function::Copy,
            Function::Normalise(norm) => Function::Normalise(norm.load(loader)?),
            Function::Gate(activation, up) => Function::Gate(activation, loader.value(up, WIDTH)?),
        };
        let words = match out {
            Out::Narrow(at) => loader.words(at, WIDTH)?,
            Out::Store(at) | Out::Add(at) => loader.value(at, WIDTH)?,
        };
        loader.push(Self { input: loader.value(input, WIDTH)?, function, out, words });
        Ok(())
    }
}

impl<const WIDTH: usize> Op for Map<WIDTH> {
    fn run(&self, pass: &Pass) {
        pass.each_row(pass.rows.clone(), |mut scratch, row| {
            let values = scratch.take(WIDTH);
            // SAFETY: the row is this call's, and the input is copied before the output is taken.
            values.copy_from_slice(unsafe { self.input.read(row) });
            match &self.function {
                Function::Copy => {}
                Function::Normalise(gain) => gain.apply(pass, values),
                Function::Gate(activation, up) => {
                    // SAFETY: as above.
                    for (gate, up) in values.iter_mut().zip(unsafe { up.read(row) }) {
                        *gate = activation.of(f64::from(*gate)) as f32 * up;
                    }
                }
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
