//! Fusion: folds norms, activations, rope, KV writes and residual sums into the matmuls beside
//! them, and joins matmuls that read the same input.

use super::*;

/// An op before fusion.
pub(super) enum Primitive {
    Normalise {
        input: View,
        norm: Norm,
        out: ValueId,
    },
    Project {
        input: ValueId,
        projection: Projection,
        out: ValueId,
    },
    /// Consumes these projections' results, in this order, in the way that `epilogue` says.
    Finish {
        inputs: Vec<ValueId>,
        epilogue: Epilogue,
    },
    /// An op that only takes a norm into its input, or results from where fusion put them.
    Whole(Op),
}

/// Fuses one layer. It may add to `values`; those that it removes are no longer used by any op.
pub(super) fn fuse(primitives: Vec<Primitive>, values: &mut Vec<Value>) -> Vec<Op> {
    let mut fuser = Fuser {
        values,
        norms: Vec::new(),
        pending: Vec::new(),
        moved: Vec::new(),
        ops: Vec::new(),
    };
    for primitive in primitives {
        fuser.take(primitive);
    }
    fuser.ops
}

/// A projection whose result nothing has asked for yet.
struct Pending {
    input: ValueId,
    projection: Projection,
    out: ValueId,
}

struct Fuser<'a> {
    values: &'a mut Vec<Value>,
    /// Normalised values are never stored: each reader computes its own.
    norms: Vec<(ValueId, Input)>,
    pending: Vec<Pending>,
    /// Results that became part of a joined matmul's.
    moved: Vec<(ValueId, View)>,
    ops: Vec<Op>,
}

impl Fuser<'_> {
    fn take(&mut self, primitive: Primitive) {
        match primitive {
            Primitive::Normalise { input, norm, out } => {
                let view = self.resolve(input);
                self.norms.push((out, Input { view, norm: Some(norm) }));
            }
            Primitive::Project { input, projection, out } => {
                self.pending.push(Pending { input, projection, out });
            }
            Primitive::Finish { inputs, epilogue } => {
                let joined = self.pending.extract_if(.., |one| inputs.contains(&one.out)).collect();
                self.emit(joined, epilogue);
            }
            Primitive::Whole(mut op) => {
                if let Op::ExpertsUp { input, .. } = &mut op {
                    *input = self.input(input.view.value);
                }
                for view in op.views_mut() {
                    *view = self.resolve(*view);
                }
                self.ops.push(op);
            }
        }
    }

    /// Where `view` really lies. If it is a pending result, that projection is emitted now, joined
    /// with those of its siblings that are stored alike.
    fn resolve(&mut self, view: View) -> View {
        if let Some(wanted) = self.pending.iter().find(|one| one.out == view.value) {
            let key = (wanted.input, wanted.projection.matrix.storage);
            let joined: Vec<_> = self
                .pending
                .extract_if(.., |one| (one.input, one.projection.matrix.storage) == key)
                .collect();
            let value = ValueId(self.values.len());
            let mut offset = 0;
            for one in &joined {
                let width = one.projection.matrix.rows;
                self.moved.push((one.out, View { value, offset, width }));
                offset += width;
            }
            let name = self.values[joined[0].out.0].name;
            self.values.push(Value {
                name,
                width: offset.next_multiple_of(32),
                element: Element::F32,
            });
            self.emit(joined, Epilogue::Store(value));
        }
        match self.moved.iter().find(|(old, _)| *old == view.value) {
            Some((_, new)) => View { value: new.value, offset: new.offset + view.offset, ..view },
            None => view,
        }
    }

    fn input(&self, value: ValueId) -> Input {
        match self.norms.iter().find(|(normalised, _)| *normalised == value) {
            Some((_, input)) => input.clone(),
            None => Input {
                view: View { value, offset: 0, width: self.values[value.0].width },
                norm: None,
            },
        }
    }

    fn emit(&mut self, joined: Vec<Pending>, epilogue: Epilogue) {
        let input = self.input(joined[0].input);
        let parts = joined.into_iter().map(|one| one.projection).collect();
        self.ops.push(Op::Linear(Linear { input, parts, epilogue }));
    }
}
