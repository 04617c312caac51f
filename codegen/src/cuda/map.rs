//! A function of one row that no matmul has taken in.

use plimsoll_cuda_program::{Argument, Count, Element};
use plimsoll_ir::{Function, Map, RESIDUAL, View};

use super::builder::{Builder, Call, at};
use super::kernel::{File, Instance, gating, shape};

impl Builder<'_> {
    pub(super) fn map(&mut self, op: &Map) {
        let (input, out) = (self.view(op.input), self.value(op.out));
        let mut width = input.width;
        let other = |view: &View| {
            let other = self.view(*view);
            (
                shape![OTHER_STRIDE = other.stride, OTHER_NARROW = other.format != Element::F32],
                at(other),
            )
        };
        let (function, (own, field)) = match &op.function {
            Function::Copy => ("Copy", (String::new(), Argument::Number(0))),
            Function::Normalise(norm) => {
                width = norm.gain.length;
                ("Normalised", (shape![EPS = norm.eps], Argument::Weight(self.vector(&norm.gain))))
            }
            Function::Gate(activation, up) => {
                let (shape, field) = other(up);
                ("Gated", (shape + &gating(*activation), field))
            }
            Function::Add(view) => ("Added", other(view)),
            Function::Weigh(view) => ("TimesSigmoid", other(view)),
            Function::Scale(by) => ("Scaled", (String::new(), Argument::Weight(self.vector(by)))),
        };
        let shape = shape![
            WIDTH = width,
            IN_STRIDE = input.stride,
            OUT_STRIDE = out.stride,
            NARROW = out.format != Element::F32,
            ADDS = op.out == RESIDUAL,
        ];
        let instance = Instance {
            template: format!("Map<Shape, {function}<Shape>>"),
            ..Instance::new(File::Map, "Map", 128, shape + &own)
        };
        let arguments = vec![self.count(Count::Rows), at(input), field, at(out)];
        self.launch(
            &format!("map_{}", function.to_lowercase()),
            instance,
            Call { across: [input.width / width, 1], ..Call::rows(1, arguments) },
        );
    }
}
