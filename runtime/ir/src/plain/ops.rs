//! What each op computes.

use std::collections::BTreeSet;

use super::formulas::*;
use super::{Evaluator, Result, Row, Stores, Table, rounded};
use crate::*;

fn gated(activation: Activation, gates: &[f64], ups: &[f64]) -> Vec<f64> {
    gates.iter().zip(ups).map(|(&gate, up)| activation.of(gate) * up).collect()
}

/// Run number `index` of `width` numbers.
fn part(numbers: &[f64], index: usize, width: u64) -> &[f64] {
    &numbers[index * width as usize..][..width as usize]
}

impl Evaluator<'_> {
    /// Runs one op of the layer. `rows` must hold the values that it reads, and `stores` the rows.
    pub fn apply(&self, op: &Op, rows: &mut [Row], stores: &mut Stores) -> Result<()> {
        match op {
            Op::Linear(op) => self.linear(op, rows, stores)?,
            Op::Map(op) => self.map(op, rows)?,
            Op::Write(op) => self.write_row(op, rows, stores)?,
            Op::Attention(op) => rows.iter_mut().for_each(|row| self.attention(op, row, stores)),
            Op::Select(op) => rows.iter_mut().for_each(|row| self.select(op, row, stores)),
            Op::Absorb(op) => self.absorb(op, rows)?,
            Op::Expand(op) => self.expand(op, rows)?,
            Op::Route(op) => self.route(op, rows)?,
            Op::ExpertsUp(op) => self.experts_up(op, rows)?,
            Op::ExpertsDown(op) => self.experts_down(op, rows)?,
        }
        Ok(())
    }

    fn linear(&self, op: &Linear, rows: &mut [Row], stores: &mut Stores) -> Result<()> {
        let (inputs, mut parts) = (self.input(&op.input, rows)?, Vec::new());
        for Projection { matrix, bias } in &op.parts {
            let mut sums = self.weights(matrix, 0)?.multiply(&inputs, 0..matrix.rows as usize);
            if let Some(bias) = bias {
                let bias = self.vector(bias)?;
                sums.iter_mut().for_each(|sums| add(sums, &bias, 1.0));
            }
            parts.push(sums);
        }
        for (index, row) in rows.iter_mut().enumerate() {
            let sums: Table = parts.iter().map(|part| part[index].clone()).collect();
            match &op.epilogue {
                Epilogue::Store(out) => self.write(row, *out, sums.concat()),
                Epilogue::Residual => self.write(row, RESIDUAL, sums.concat()),
                Epilogue::Gate(activation, out) => {
                    self.write(row, *out, gated(*activation, &sums[0], &sums[1]))
                }
                Epilogue::Qkv(qkv) => self.qkv(qkv, sums, row, stores)?,
            }
        }
        Ok(())
    }

    fn qkv(&self, op: &Qkv, mut sums: Table, row: &mut Row, stores: &mut Stores) -> Result<()> {
        for (index, heads) in sums[..2].iter_mut().enumerate() {
            for head in heads.chunks_mut(self.store(op.keys).dim as usize) {
                if let Some(norms) = &op.norms {
                    normalise(head, &self.vector(&norms[index].gain)?, norms[index].eps);
                }
                rotate(head, &op.rotation, row.position);
            }
        }
        self.write(row, op.query, sums[0].clone());
        self.keep(stores, row, op.keys, sums[1].clone());
        self.keep(stores, row, op.values, sums[2].clone());
        Ok(())
    }

    fn map(&self, op: &Map, rows: &mut [Row]) -> Result<()> {
        for row in rows {
            let mut numbers = row.get(op.input).to_vec();
            match &op.function {
                Function::Copy => {}
                Function::Normalise(norm) => {
                    normalise(&mut numbers, &self.vector(&norm.gain)?, norm.eps)
                }
                Function::Gate(activation, up) => {
                    numbers = gated(*activation, &numbers, row.get(*up))
                }
            }
            self.write(row, op.out, numbers);
        }
        Ok(())
    }

    fn write_row(&self, op: &Write, rows: &[Row], stores: &mut Stores) -> Result<()> {
        let gain = self.vector(&op.norm.gain)?;
        let bias = op.bias.as_ref().map(|bias| self.vector(bias)).transpose()?;
        for row in rows {
            let mut numbers = row.get(op.input).to_vec();
            let normed = &mut numbers[..gain.len()];
            if bias.is_some() {
                let mean = normed.iter().sum::<f64>() / gain.len() as f64;
                normed.iter_mut().for_each(|number| *number -= mean);
            }
            normalise(normed, &gain, op.norm.eps);
            add(normed, bias.as_deref().unwrap_or_default(), 1.0);
            rotate(&mut numbers[op.turned as usize..], &op.rotation, row.position);
            self.keep(stores, row, op.store, numbers);
        }
        Ok(())
    }

    fn attention(&self, op: &Attention, row: &mut Row, stores: &Stores) {
        let (keys, values) = (self.store(op.keys), self.store(op.values));
        let mut positions: Vec<_> = (keys.keep.first_row(row.position)..=row.position).collect();
        if let Some(selection) = op.selection {
            let selected = row.values[&selection].iter().take(positions.len());
            positions = selected.map(|&position| position as usize).collect();
        }
        let stored = |&at: &usize| [op.keys, op.values].map(|id| &stores[&(row.sequence, id, at)]);
        let stored: Vec<_> = positions.iter().map(stored).collect();
        let head = |head: usize| {
            let shared = head / (op.heads / keys.heads) as usize;
            let own = stored.iter().map(|[key, value]| {
                let value = &part(value, shared, values.dim)[..op.value_dim as usize];
                [part(key, shared, keys.dim), value]
            });
            attend(part(&row.values[&op.query], head, keys.dim), &Vec::from_iter(own), op.scale)
        };
        let out = (0..op.heads as usize).flat_map(head).collect();
        self.write(row, op.out, out);
    }

    fn select(&self, op: &Select, row: &mut Row, stores: &Stores) {
        let (mut query, dim) = (row.get(op.query).to_vec(), self.store(op.keys).dim as usize);
        query.chunks_mut(dim).for_each(|head| rotate(head, &op.rotation, row.position));
        let query = rounded(self.graph.precision.element(), query);
        let score = |position| {
            let key = &stores[&(row.sequence, op.keys, position)];
            let positive = query.chunks(dim).map(|head| dot(head, key).max(0.0));
            dot(&Vec::from_iter(positive), row.get(op.weights))
        };
        let scores: Vec<f64> = (0..=row.position).map(score).collect();
        self.choose(row, op.out, &scores);
    }

    fn absorb(&self, op: &Absorb, rows: &mut [Row]) -> Result<()> {
        let LatentHeads { heads, nope_dim, rope_dim, value_dim, .. } = op.shape;
        let (matrix, mut out) = (self.weights(&op.kv_up, 0)?, vec![Vec::new(); rows.len()]);
        for head in 0..heads as usize {
            let own = |row: &Row| part(row.get(op.query), head, nope_dim + rope_dim).to_vec();
            let mut plain: Table = rows.iter().map(own).collect();
            let rest: Table =
                plain.iter_mut().map(|own| own.split_off(nope_dim as usize)).collect();
            let first = head * (nope_dim + value_dim) as usize;
            let sums = matrix.multiply_transposed(&plain, first..first + nope_dim as usize);
            for (index, (sums, mut rest)) in sums.into_iter().zip(rest).enumerate() {
                rotate(&mut rest, &op.rotation, rows[index].position);
                out[index].extend(sums.into_iter().chain(rest));
            }
        }
        rows.iter_mut().zip(out).for_each(|(row, out)| self.write(row, op.out, out));
        Ok(())
    }

    fn expand(&self, op: &Expand, rows: &mut [Row]) -> Result<()> {
        let LatentHeads { heads, kv_rank, nope_dim, value_dim, .. } = op.shape;
        let (matrix, mut out) = (self.weights(&op.kv_up, 0)?, vec![Vec::new(); rows.len()]);
        for head in 0..heads as usize {
            let own = |row: &Row| part(&row.values[&op.input], head, kv_rank).to_vec();
            let end = (head + 1) * (nope_dim + value_dim) as usize;
            let sums =
                matrix.multiply(&rows.iter().map(own).collect(), end - value_dim as usize..end);
            out.iter_mut().zip(sums).for_each(|(out, sums)| out.extend(sums));
        }
        rows.iter_mut().zip(out).for_each(|(row, out)| self.write(row, op.out, out));
        Ok(())
    }

    fn route(&self, op: &Route, rows: &mut [Row]) -> Result<()> {
        let bias = op.bias.as_ref().map(|bias| self.vector(bias)).transpose()?;
        for row in rows {
            let logits = row.get(op.logits);
            let scores = match bias {
                Some(_) => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
                None => softmax(logits),
            };
            let mut swayed = scores.clone();
            add(&mut swayed, bias.as_deref().unwrap_or_default(), 1.0);
            let choices = self.choose(row, op.choices, &swayed);
            let chosen = choices.iter().map(|&expert| scores[expert as usize]);
            let total = if op.normalise { chosen.clone().sum::<f64>() + 1e-20 } else { 1.0 };
            let weights = chosen.map(|score| score / total * f64::from(op.scale)).collect();
            self.write(row, op.weights, weights);
        }
        Ok(())
    }

    /// For each row, side by side in the order of its choices: `input(row, rank)` times that
    /// expert's `matrix`.
    fn routed(
        &self,
        rows: &[Row],
        choices: ValueId,
        matrix: &Matrix,
        input: impl Fn(usize, usize) -> Vec<f64>,
    ) -> Result<Table> {
        let mut out: Vec<Table> =
            rows.iter().map(|row| vec![Vec::new(); row.values[&choices].len()]).collect();
        let chosen = |row: &Row| Vec::from_iter(row.values[&choices].iter().map(|&at| at as usize));
        for expert in BTreeSet::from_iter(rows.iter().flat_map(chosen)) {
            let rank = |row| chosen(&rows[row]).into_iter().position(|chosen| chosen == expert);
            let items = Vec::from_iter((0..rows.len()).filter_map(|row| Some((row, rank(row)?))));
            let inputs = items.iter().map(|&(row, rank)| input(row, rank)).collect();
            let sums = self.weights(matrix, expert)?.multiply(&inputs, 0..matrix.rows as usize);
            items.into_iter().zip(sums).for_each(|((row, rank), sums)| out[row][rank] = sums);
        }
        Ok(out.iter().map(|parts| parts.concat()).collect())
    }

    fn experts_up(&self, op: &ExpertsUp, rows: &mut [Row]) -> Result<()> {
        let inputs = self.input(&op.input, rows)?;
        let gates = self.routed(rows, op.choices, &op.gate, |row, _| inputs[row].clone())?;
        let ups = self.routed(rows, op.choices, &op.up, |row, _| inputs[row].clone())?;
        for (row, (gates, ups)) in rows.iter_mut().zip(gates.iter().zip(&ups)) {
            self.write(row, op.out, gated(op.activation, gates, ups));
        }
        Ok(())
    }

    fn experts_down(&self, op: &ExpertsDown, rows: &mut [Row]) -> Result<()> {
        let input =
            |row: usize, rank| part(&rows[row].values[&op.input], rank, op.down.columns).to_vec();
        let parts = self.routed(rows, op.choices, &op.down, input)?;
        for (row, parts) in rows.iter_mut().zip(parts) {
            let mut sum = vec![0.0; op.down.rows as usize];
            for (part, &weight) in parts.chunks(sum.len()).zip(&row.values[&op.weights]) {
                add(&mut sum, part, weight);
            }
            self.write(row, op.parts, parts);
            self.write(row, RESIDUAL, sum);
        }
        Ok(())
    }
}
