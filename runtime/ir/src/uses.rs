//! Each op's operands, listed, for whatever treats all ops alike.

use crate::*;

/// What an op touches.
#[derive(Debug, Default)]
pub struct Uses<'a> {
    /// The op's kind, in words.
    pub name: &'static str,
    pub reads: Vec<ValueId>,
    /// To write [`RESIDUAL`] is to add to it.
    pub writes: Vec<ValueId>,
    pub stores_read: Vec<StoreId>,
    pub stores_written: Vec<StoreId>,
    pub matrices: Vec<&'a Matrix>,
    /// If each expert has its own of those matrices.
    pub experts: Option<Experts>,
    pub vectors: Vec<&'a Vector>,
    /// Those of which each expert has its own.
    pub expert_vectors: Vec<&'a Vector>,
    pub rotation: Option<&'a Rotation>,
}

impl Op {
    pub fn uses(&self) -> Uses<'_> {
        fn gain(input: &Input) -> Vec<&Vector> {
            input.norm.iter().map(|norm| &norm.gain).collect()
        }
        let of = |name, reads: &[ValueId], writes: &[ValueId]| Uses {
            name,
            reads: reads.to_vec(),
            writes: writes.to_vec(),
            ..Uses::default()
        };
        match self {
            Op::Linear(Linear { input, parts, epilogue }) => {
                let reads = &[input.view.value];
                let mut uses = match epilogue {
                    Epilogue::Store(out) => of("matmul", reads, &[*out]),
                    Epilogue::Residual => of("residual matmul", reads, &[RESIDUAL]),
                    Epilogue::Gate(_, out) => of("gate and up", reads, &[*out]),
                    Epilogue::Qkv(qkv) => Uses {
                        stores_written: vec![qkv.keys, qkv.values],
                        vectors: qkv.norms.iter().flatten().map(|norm| &norm.gain).collect(),
                        rotation: Some(&qkv.rotation),
                        ..of("query, key and value", reads, &[qkv.query])
                    },
                };
                uses.matrices.extend(parts.iter().map(|part| &part.matrix));
                uses.vectors.extend(gain(input));
                uses.vectors.extend(parts.iter().flat_map(|part| &part.bias));
                uses
            }
            Op::Map(Map { input, function, out }) => match function {
                Function::Copy => of("sum", &[input.value], &[*out]),
                Function::Normalise(norm) => {
                    Uses { vectors: vec![&norm.gain], ..of("norm", &[input.value], &[*out]) }
                }
                Function::Gate(_, up) => of("gate", &[input.value, up.value], &[*out]),
                Function::Add(other) => of("sum of two", &[input.value, other.value], &[*out]),
                Function::Weigh(by) => of("weighing", &[input.value, by.value], &[*out]),
                Function::Scale(by) => {
                    Uses { vectors: vec![by], ..of("scaling", &[input.value], &[*out]) }
                }
            },
            Op::Write(op) => Uses {
                stores_written: vec![op.store],
                vectors: [&op.norm.gain].into_iter().chain(&op.bias).collect(),
                rotation: Some(&op.rotation),
                ..of("cache write", &[op.input.value], &[])
            },
            Op::Attention(op) => Uses {
                reads: [op.query].into_iter().chain(op.selection).collect(),
                stores_read: vec![op.keys, op.values],
                vectors: op.sinks.iter().collect(),
                ..of("attention", &[], &[op.out])
            },
            Op::Select(op) => Uses {
                stores_read: vec![op.keys],
                rotation: Some(&op.rotation),
                ..of("selection", &[op.query.value, op.weights.value], &[op.out])
            },
            Op::Absorb(op) => Uses {
                matrices: vec![&op.kv_up],
                rotation: Some(&op.rotation),
                ..of("absorb", &[op.query.value], &[op.out])
            },
            Op::Expand(op) => {
                Uses { matrices: vec![&op.kv_up], ..of("expand", &[op.input], &[op.out]) }
            }
            Op::Route(op) => Uses {
                vectors: op.bias.iter().chain(&op.expert_scales).collect(),
                ..of("routing", &[op.logits.value], &[op.choices, op.weights])
            },
            Op::ExpertsUp(op) => Uses {
                matrices: vec![&op.gate, &op.up],
                experts: Some(op.experts),
                vectors: gain(&op.input),
                expert_vectors: op.biases.iter().flatten().collect(),
                ..of("experts' gate and up", &[op.input.view.value, op.choices], &[op.out])
            },
            Op::ExpertsDown(op) => Uses {
                matrices: vec![&op.down],
                experts: Some(op.experts),
                expert_vectors: op.bias.iter().collect(),
                ..of("experts' down", &[op.input, op.choices, op.weights], &[op.parts, op.out])
            },
            Op::Convolve(op) => Uses {
                stores_read: vec![op.store],
                stores_written: vec![op.store],
                vectors: op.taps.iter().collect(),
                ..of("convolution", &[op.input.value], &[op.out])
            },
            Op::Delta(op) => Uses {
                stores_read: vec![op.store],
                stores_written: vec![op.store],
                vectors: vec![&op.rate, &op.step_bias],
                ..of("delta rule", &[op.input, op.step.value, op.strength.value], &[op.out])
            },
        }
    }

    /// The values that it reads or writes.
    pub fn values(&self) -> Vec<ValueId> {
        let Uses { reads, writes, .. } = self.uses();
        [reads, writes].concat()
    }
}
