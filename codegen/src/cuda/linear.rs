//! Dense matmuls and their epilogues.

use plimsoll_cuda_program::meaning::{self, Meaning};
use plimsoll_cuda_program::{Argument, Count, Format, Order};
use plimsoll_dsl::model::Pairing;

use super::builder::{Builder, Call, at, rope};
use super::kernel::{File, Instance, shape};
use super::matmul::{Operand, Product};
use crate::graph::{self, Epilogue, Linear, Qkv};

impl Builder<'_> {
    pub(super) fn input(&mut self, input: &graph::Input) -> meaning::Input {
        let norm = input.norm.as_ref().map(|norm| self.norm(norm));
        meaning::Input { values: self.view(input.view), norm }
    }

    pub(super) fn linear(&mut self, linear: &Linear) -> Meaning {
        use meaning::Epilogue as Plain;
        let (mut order, mut heads) = (Order::Plain, None);
        let (label, epilogue, out) = match &linear.epilogue {
            Epilogue::Store(out) => (self.graph.values[out.0].name, Plain::Store, *out),
            Epilogue::Residual => ("residual", Plain::Add, self.graph.residual),
            Epilogue::SwiGlu(out) => {
                order = Order::Halves(2 * linear.parts[0].matrix.rows);
                ("gate_up", Plain::SwiGlu, *out)
            }
            Epilogue::Qkv(qkv) => {
                let head_dim = qkv.shape.head_dim;
                if qkv.rotation.pairing == Pairing::Halves {
                    order = Order::Halves(head_dim);
                }
                heads = Some(qkv);
                let norms =
                    qkv.norms.as_ref().map(|both| both.each_ref().map(|one| self.norm(one)));
                ("qkv", Plain::Qkv { head_dim, norms, rope: rope(&qkv.rotation) }, qkv.query)
            }
        };
        let matrices: Vec<_> = linear.parts.iter().map(|part| &part.matrix).collect();
        let biases: Vec<_> = linear.parts.iter().filter_map(|part| part.bias.as_ref()).collect();
        assert!(biases.is_empty() || biases.len() == matrices.len(), "joined parts differ in bias");
        let plain = meaning::Linear {
            input: self.input(&linear.input),
            sampled: false,
            matrix: self.stacked(&matrices, 1, order),
            bias: (!biases.is_empty()).then(|| self.vectors(&biases, order)),
            epilogue,
            out: self.value(out),
        };
        self.dense(label, &plain, heads);
        Meaning::Linear(plain)
    }

    /// Launches `linear`. `qkv` is the graph's epilogue, if it is of that kind.
    pub(super) fn dense(&mut self, label: &str, linear: &meaning::Linear, qkv: Option<&Qkv>) {
        let meaning::Linear { input, matrix, out, .. } = linear;
        let count = if linear.sampled { Count::Samples } else { Count::Rows };
        let bias = linear.bias.as_ref().map(|bias| bias.address);
        let product = |epilogue| Product { label, matrix, used: 1, bias, epilogue };
        let Some(qkv) = qkv else {
            let template = match linear.epilogue {
                meaning::Epilogue::Add => "Add",
                meaning::Epilogue::SwiGlu => "SwiGlu",
                _ => "Store",
            };
            let epilogue = Operand::writing(template, *out, out.stride);
            return self.multiply(&product(epilogue), *input, count);
        };
        let epilogue = self.qkv(qkv);
        let Some(norms) = &qkv.norms else {
            return self.multiply(&product(epilogue), *input, count);
        };

        // A head's norm needs sums from several blocks, so a second kernel finishes the heads.
        let sums = self.temporary(self.chunk, matrix.rows, Format::F32);
        self.multiply(&product(Operand::writing("Store", sums, sums.stride)), *input, count);
        let shape = epilogue.shape + &shape![QUERY_EPS = norms[0].eps, KEY_EPS = norms[1].eps];
        let mut arguments = vec![self.count(count), at(sums)];
        arguments.extend(norms.iter().map(|norm| Argument::Weight(self.vector(&norm.gain))));
        arguments.extend(epilogue.fields);
        let across = [(matrix.rows / qkv.shape.head_dim).div_ceil(4), 1];
        let call = Call { across, ..Call::rows(1, arguments) };
        self.launch(
            "normalise_heads",
            Instance::new(File::Qkv, "NormaliseHeads", 128, shape),
            call,
        );
    }

    fn qkv(&self, qkv: &Qkv) -> Operand {
        let rows = Argument::Scratch(self.buffers.rows);
        let mut fields = vec![rows, self.angles_of(&qkv.rotation), at(self.value(qkv.query))];
        fields.extend(self.cache());
        let shape = shape![
            HEADS = qkv.shape.heads,
            KV_HEADS = qkv.shape.kv_heads,
            HEAD_DIM = qkv.shape.head_dim,
            ROW_WIDTH = self.row_width(),
            NEIGHBOURS = qkv.rotation.pairing == Pairing::Neighbours,
        ];
        Operand { template: "Qkv", shape, fields }
    }
}
