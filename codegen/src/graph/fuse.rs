//! Fusion: folds norms, gates and residual sums into the matmuls beside them, and joins matmuls that
//! read the same input. Whatever it cannot fold stays as it is.

use plimsoll_ir::*;

/// Fuses one layer. It may add to `values`; those that it removes are no longer used by any op.
pub(super) fn fuse(ops: &[Op], values: &mut Vec<Value>) -> Vec<Op> {
    let (norms, pending, moved, fused) = Default::default();
    let mut fuser = Fuser { values, norms, pending, moved, fused };
    for (index, op) in ops.iter().enumerate() {
        fuser.take(op.clone(), &ops[index + 1..]);
    }
    fuser.flush();
    fuser.fused
}

/// A matmul whose sums nothing has asked for yet.
struct Pending {
    input: Input,
    part: Projection,
    out: ValueId,
}

impl Pending {
    fn joins(&self, other: &Pending) -> bool {
        let kind = |it: &Pending| (it.part.matrix.encoding, it.part.bias.is_some());
        self.input == other.input && kind(self) == kind(other)
    }
}

struct Fuser<'a> {
    values: &'a mut Vec<Value>,
    /// Normalised values that are never stored: each reader computes its own.
    norms: Vec<(ValueId, Input)>,
    pending: Vec<Pending>,
    /// Sums that became part of a joined matmul's.
    moved: Vec<(ValueId, View)>,
    fused: Vec<Op>,
}

/// An op's left side if it is a matmul that can normalise it, and the other views that it reads.
fn inputs(op: &mut Op) -> (Option<&mut Input>, Vec<&mut View>) {
    match op {
        Op::Linear(Linear { input, .. }) | Op::ExpertsUp(ExpertsUp { input, .. }) => {
            (Some(input), vec![])
        }
        Op::Map(Map { input, function, .. }) => match function {
            Function::Gate(_, other) | Function::Add(other) | Function::Weigh(other) => {
                (None, vec![input, other])
            }
            Function::Copy | Function::Normalise(_) | Function::Scale(_) => (None, vec![input]),
        },
        Op::Select(Select { query, weights, .. }) => (None, vec![query, weights]),
        Op::Delta(Delta { step, strength, .. }) => (None, vec![step, strength]),
        Op::Write(Write { input: view, .. })
        | Op::Convolve(Convolve { input: view, .. })
        | Op::Absorb(Absorb { query: view, .. })
        | Op::Route(Route { logits: view, .. }) => (None, vec![view]),
        Op::Attention(_) | Op::Expand(_) | Op::ExpertsDown(_) => (None, vec![]),
    }
}

fn reads(op: &Op, value: ValueId) -> bool {
    op.uses().reads.contains(&value)
}

/// Whether only matmuls read `out`, and all of them before anything changes `input`.
fn is_only_multiplied(input: ValueId, out: ValueId, later: &[Op]) -> bool {
    let changed = later.iter().position(|op| op.uses().writes.contains(&input));
    let mut readers = later.iter().enumerate().filter(|(_, op)| reads(op, out));
    out != RESIDUAL
        && readers
            .all(|(at, op)| changed.is_none_or(|it| at < it) && inputs(&mut op.clone()).0.is_some())
}

impl Fuser<'_> {
    fn take(&mut self, mut op: Op, later: &[Op]) {
        if let Op::Map(map) = &op
            && self.fold(map, later)
        {
            return;
        }
        let (input, views) = inputs(&mut op);
        if let Some(input) = input
            && let Some((_, normalising)) = self.norms.iter().find(|it| it.0 == input.view.value)
        {
            *input = normalising.clone();
        }
        views.into_iter().for_each(|view| *view = self.resolve(*view));
        if let Op::Linear(Linear { input, parts, epilogue: Epilogue::Store(out) }) = &op
            && let [part] = &parts[..]
        {
            return self.pending.push(Pending {
                input: input.clone(),
                part: part.clone(),
                out: *out,
            });
        }
        self.push(op);
    }

    /// Makes `map` the prologue or the epilogue of matmuls, if it can be.
    fn fold(&mut self, &Map { input, ref function, out }: &Map, later: &[Op]) -> bool {
        let (sums, epilogue) = match function {
            Function::Normalise(norm)
                if norm.gain.length == input.width
                    && is_only_multiplied(input.value, out, later) =>
            {
                let view = self.resolve(input);
                self.norms.push((out, Input { view, norm: Some(norm.clone()) }));
                return true;
            }
            Function::Copy if out == RESIDUAL => (vec![input], Epilogue::Residual),
            Function::Gate(activation, up) if out != RESIDUAL => {
                (vec![input, *up], Epilogue::Gate(*activation, out))
            }
            Function::Copy
            | Function::Normalise(_)
            | Function::Gate(..)
            | Function::Add(_)
            | Function::Weigh(_)
            | Function::Scale(_) => return false,
        };
        let is_summed = |one: &Pending| sums.iter().any(|view| view.value == one.out);
        let found: Vec<_> = self.pending.iter().filter(|one| is_summed(one)).collect();
        let is_whole = |(one, view): (&&Pending, &View)| {
            *view == View { value: one.out, offset: 0, width: one.part.matrix.rows }
                && one.joins(found[0])
                && !later.iter().any(|op| reads(op, one.out))
        };
        let can_fold = found.len() == sums.len() && found.iter().zip(&sums).all(is_whole);
        if can_fold {
            let joined = self.pending.extract_if(.., |one| is_summed(one)).collect();
            self.emit(joined, epilogue);
        }
        can_fold
    }

    /// Where `view` really lies. If it is of pending sums, that matmul is emitted now.
    fn resolve(&mut self, view: View) -> View {
        if let Some(index) = self.pending.iter().position(|one| one.out == view.value) {
            self.store(index);
        }
        match self.moved.iter().find(|(old, _)| *old == view.value) {
            Some((_, new)) => View { value: new.value, offset: new.offset + view.offset, ..view },
            None => view,
        }
    }

    /// Emits a pending matmul, joined with its siblings. Only the last of them can be ragged.
    fn store(&mut self, index: usize) {
        let is_ragged = |it: &Pending| !it.part.matrix.rows.is_multiple_of(32);
        let (wanted, pending) = (&self.pending[index], &self.pending);
        let ragged =
            [wanted].into_iter().chain(pending).find(|it| it.joins(wanted) && is_ragged(it));
        let is_joined = |it: &&Pending| it.joins(wanted) && !is_ragged(it);
        let outs: Vec<_> =
            pending.iter().filter(is_joined).chain(ragged).map(|it| it.out).collect();
        let mut joined: Vec<_> = self.pending.extract_if(.., |it| outs.contains(&it.out)).collect();
        joined.sort_by_key(is_ragged);
        let (value, mut offset) = (ValueId(self.values.len()), 0);
        for one in &joined {
            let width = one.part.matrix.rows;
            self.moved.push((one.out, View { value, offset, width }));
            offset += width;
        }
        let first = self.values[joined[0].out.0].clone();
        self.values.push(Value { width: offset.next_multiple_of(32), ..first });
        self.emit(joined, Epilogue::Store(value));
    }

    fn flush(&mut self) {
        while !self.pending.is_empty() {
            self.store(0);
        }
    }

    fn emit(&mut self, joined: Vec<Pending>, epilogue: Epilogue) {
        let input = joined[0].input.clone();
        let parts = joined.into_iter().map(|one| one.part).collect();
        self.push(Op::Linear(Linear { input, parts, epilogue }));
    }

    /// A pending matmul may have yet to normalise the residual stream as it is now.
    fn push(&mut self, op: Op) {
        if op.uses().writes.contains(&RESIDUAL) {
            self.flush();
        }
        self.fused.push(op);
    }
}
