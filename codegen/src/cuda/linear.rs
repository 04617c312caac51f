//! Dense matmuls and their epilogues.

use plimsoll_cuda_program::{Argument, Count, Element, Order};
use plimsoll_ir::{Block, Epilogue, Linear, Norm, Pairing, Qkv, RESIDUAL};

use super::builder::{Builder, Call, at};
use super::kernel::{File, Instance, shape};
use super::matmul::{Input, Operand, Product};

impl Builder<'_> {
    pub(super) fn linear(&mut self, block: &Block, op: &Linear) {
        let graph = self.graph;
        let writing =
            |template, out| Operand::writing(template, self.value(out), graph.whole(out).width);
        let (label, order, epilogue) = match &op.epilogue {
            Epilogue::Store(out) => {
                (&*graph.values[out.0].name, Order::Plain, writing("Store", *out))
            }
            Epilogue::Residual => ("residual", Order::Plain, writing("Add", RESIDUAL)),
            Epilogue::Gate(activation, out) => {
                let out = self.value(*out);
                (
                    "gate_up",
                    Order::Halves(2 * out.width),
                    Operand::gating(*activation, out, out.stride),
                )
            }
            Epilogue::Qkv(qkv) => {
                let order = match qkv.rotation.pairing {
                    Pairing::Halves => Order::FirstHalves {
                        run: block.stores[qkv.keys.0].dim,
                        halved: 2 * qkv.rotation.frequencies.len() as u64,
                    },
                    Pairing::Neighbours => Order::Plain,
                };
                ("qkv", order, self.qkv(block, qkv))
            }
        };
        let matrices: Vec<_> = op.parts.iter().map(|part| &part.matrix).collect();
        let biases: Vec<_> = op.parts.iter().filter_map(|part| part.bias.as_ref()).collect();
        let (input, matrix) = (self.input(&op.input), &self.stacked(&matrices, 1, order));
        let bias = (!biases.is_empty()).then(|| self.vectors(&biases, 1, order).address);
        let product = Product { label, matrix, used: 1, bias, epilogue };
        if let Epilogue::Qkv(Qkv { norms: Some(norms), value_norm, keys, .. }) = &op.epilogue {
            self.normalised_heads(product, input, (norms, *value_norm), block.stores[keys.0].dim);
        } else {
            self.multiply(&product, input, Count::Rows);
        }
    }

    /// A head's norm needs sums from several blocks, so a second kernel finishes the heads.
    fn normalised_heads(
        &mut self,
        mut product: Product,
        input: Input,
        (norms, value_eps): (&[Norm; 2], Option<f32>),
        dim: u64,
    ) {
        let sums = self.temporary(self.chunk, product.matrix.rows, Element::F32);
        let epilogue =
            std::mem::replace(&mut product.epilogue, Operand::writing("Store", sums, sums.stride));
        self.multiply(&product, input, Count::Rows);
        let shape = epilogue.shape
            + &shape![
                QUERY_EPS = norms[0].eps,
                KEY_EPS = norms[1].eps,
                VALUE_EPS = value_eps.unwrap_or(0.0)
            ];
        let mut arguments = vec![self.count(Count::Rows), at(sums)];
        arguments.extend(norms.iter().map(|norm| Argument::Weight(self.vector(&norm.gain))));
        arguments.extend(epilogue.fields);
        let call = Call { across: [(sums.width / dim).div_ceil(4), 1], ..Call::rows(1, arguments) };
        self.launch(
            "normalise_heads",
            Instance::new(File::Qkv, "NormaliseHeads", 128, shape),
            call,
        );
    }

    fn qkv(&self, block: &Block, qkv: &Qkv) -> Operand {
        let (rows, keys) = (Argument::Scratch(self.paged().rows), block.stores[qkv.keys.0]);
        let starts = [qkv.keys, qkv.values].map(|store| block.start_of(store));
        assert_eq!(
            starts,
            [0, keys.width()],
            "a cache row starts with its keys and then its values"
        );
        let mut fields = vec![rows, self.angles_of(&qkv.rotation), at(self.value(qkv.query))];
        fields.extend(self.cache());
        let shape = shape![
            HEADS = qkv.heads,
            KV_HEADS = keys.heads,
            HEAD_DIM = keys.dim,
            TURNING = 2 * qkv.rotation.frequencies.len() as u64,
            ROW_WIDTH = self.row_width(),
            NEIGHBOURS = qkv.rotation.pairing == Pairing::Neighbours,
        ];
        Operand { template: "Qkv", shape, fields }
    }
}
