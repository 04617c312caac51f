//! The ops that carry a state from each row of a sequence to the next. Rows come in order.

use super::formulas::{delta, sigmoid};
use super::ops::part;
use super::{Evaluator, Result, Row, Stores};
use crate::*;

impl Evaluator<'_> {
    /// Takes out the state that comes before `row`.
    fn state(&self, stores: &mut Stores, row: &Row, id: StoreId) -> Result<Vec<f64>> {
        let Some(before) = row.position.checked_sub(1) else {
            return Ok(vec![0.0; self.store(id).width() as usize]);
        };
        stores.remove(&(row.sequence, id, before)).ok_or_else(|| "a row has no state".into())
    }

    pub(super) fn convolve(
        &self,
        op: &Convolve,
        rows: &mut [Row],
        stores: &mut Stores,
    ) -> Result<()> {
        let taps = op.taps.iter().map(|tap| self.vector(tap)).collect::<Result<Vec<_>>>()?;
        let width = op.input.width as usize;
        for row in rows {
            let inputs = [&self.state(stores, row, op.store)?[..], row.get(op.input)].concat();
            let channel = |channel: usize| {
                let products =
                    inputs.chunks(width).zip(&taps).map(|(row, tap)| row[channel] * tap[channel]);
                Activation::Silu.gate(products.sum(), 1.0)
            };
            self.write(row, op.out, (0..width).map(channel).collect());
            self.keep(stores, row, op.store, inputs[width..].to_vec());
        }
        Ok(())
    }

    pub(super) fn delta(&self, op: &Delta, rows: &mut [Row], stores: &mut Stores) -> Result<()> {
        let (rates, biases) = (self.vector(&op.rate)?, self.vector(&op.step_bias)?);
        let Store { heads, dim, .. } = *self.store(op.store);
        for row in rows {
            let (mut state, mut out) = (self.state(stores, row, op.store)?, Vec::new());
            let input = &row.values[&op.input];
            let values = &input[(2 * op.key_heads * op.key_dim) as usize..];
            for (head, state) in state.chunks_mut(dim as usize).enumerate() {
                let shared = head / (heads / op.key_heads) as usize;
                let [query, key] =
                    [shared, op.key_heads as usize + shared].map(|at| part(input, at, op.key_dim));
                let step = row.get(op.step)[head] + biases[head];
                let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
                let (decay, strength) =
                    ((-rates[head].exp() * softplus).exp(), sigmoid(row.get(op.strength)[head]));
                out.extend(delta(
                    state,
                    [query, key, part(values, head, dim / op.key_dim)],
                    decay,
                    strength,
                ));
            }
            self.write(row, op.out, out);
            self.keep(stores, row, op.store, state);
        }
        Ok(())
    }
}
