//! A function of one row that no matmul has taken in.

use plimsoll_cuda_program::{Argument, Count, Element};
use plimsoll_ir::{Function, Map, RESIDUAL};

use super::builder::{Builder, Call, at};
use super::kernel::{File, Instance, shape};

impl Builder<'_> {
    pub(super) fn map(&mut self, op: &Map) {
        let (input, out) = (self.view(op.input), self.value(op.out));
        let (function, own, field) = match &op.function {
            Function::Copy => ("Copy", String::new(), Argument::Number(0)),
            Function::Normalise(norm) => {
                ("Normalised", shape![EPS = norm.eps], Argument::Weight(self.vector(&norm.gain)))
            }
            Function::Gate(activation, up) => {
                let up = self.view(*up);
                ("Gated", shape![ACTIVATION = *activation, UP_STRIDE = up.stride], at(up))
            }
        };
        let shape = shape![
            WIDTH = input.width,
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
            Call::rows(1, arguments),
        );
    }
}
