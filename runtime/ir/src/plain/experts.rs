//! Routing, and the experts' products.

use std::collections::BTreeSet;

use super::formulas::{add, keep_groups, sigmoid, softmax};
use super::ops::{gated, part};
use super::{Evaluator, Result, Row, Table};
use crate::*;

impl Evaluator<'_> {
    pub(super) fn route(&self, op: &Route, rows: &mut [Row]) -> Result<()> {
        let (bias, scales) = (self.optional(&op.bias)?, self.optional(&op.expert_scales)?);
        for row in rows {
            let mut logits = vec![0.0; op.logits.width as usize];
            add(&mut logits, row.get(op.logits), op.logit_scale.into());
            let scores = match bias {
                Some(_) => logits.into_iter().map(sigmoid).collect(),
                None => softmax(&logits),
            };
            let mut swayed = scores.clone();
            add(&mut swayed, bias.as_deref().unwrap_or_default(), 1.0);
            keep_groups(&mut swayed, op.groups as usize, op.kept_groups as usize);
            let choices = self.choose(row, op.choices, &swayed);
            let chosen = choices.iter().map(|&expert| scores[expert as usize]);
            let total = if op.normalise { chosen.clone().sum::<f64>() + 1e-20 } else { 1.0 };
            let own = |&expert: &f64| scales.as_ref().map_or(1.0, |scales| scales[expert as usize]);
            let weight = |(score, expert)| score / total * f64::from(op.scale) * own(expert);
            let weights = chosen.zip(&choices).map(weight).collect();
            self.write(row, op.weights, weights);
        }
        Ok(())
    }

    /// For each row, side by side in the order of its choices: `input(row, rank)` times that
    /// expert's `matrix`, plus its `bias`.
    fn routed(
        &self,
        rows: &[Row],
        choices: ValueId,
        (matrix, bias): (&Matrix, Option<&Vector>),
        input: impl Fn(usize, usize) -> Vec<f64>,
    ) -> Result<Table> {
        let mut out: Vec<Table> =
            rows.iter().map(|row| vec![Vec::new(); row.values[&choices].len()]).collect();
        let chosen = |row: &Row| Vec::from_iter(row.values[&choices].iter().map(|&at| at as usize));
        for expert in BTreeSet::from_iter(rows.iter().flat_map(chosen)) {
            let rank = |row| chosen(&rows[row]).into_iter().position(|chosen| chosen == expert);
            let items = Vec::from_iter((0..rows.len()).filter_map(|row| Some((row, rank(row)?))));
            let inputs = items.iter().map(|&(row, rank)| input(row, rank)).collect();
            let mut sums = self.weights(matrix, expert)?.multiply(&inputs, 0..matrix.rows as usize);
            let bias = bias.map(|bias| self.expert_vector(bias, expert)).transpose()?;
            sums.iter_mut().for_each(|sums| add(sums, bias.as_deref().unwrap_or_default(), 1.0));
            items.into_iter().zip(sums).for_each(|((row, rank), sums)| out[row][rank] = sums);
        }
        Ok(out.iter().map(|parts| parts.concat()).collect())
    }

    pub(super) fn experts_up(&self, op: &ExpertsUp, rows: &mut [Row]) -> Result<()> {
        let inputs = self.input(&op.input, rows)?;
        let bias = |index: usize| op.biases.as_ref().map(|biases| &biases[index]);
        let product = |part| self.routed(rows, op.choices, part, |row, _| inputs[row].clone());
        let (gates, ups) = (product((&op.gate, bias(0)))?, product((&op.up, bias(1)))?);
        for (row, (gates, ups)) in rows.iter_mut().zip(gates.iter().zip(&ups)) {
            self.write(row, op.out, gated(op.activation, gates, ups));
        }
        Ok(())
    }

    pub(super) fn experts_down(&self, op: &ExpertsDown, rows: &mut [Row]) -> Result<()> {
        let input =
            |row: usize, rank| part(&rows[row].values[&op.input], rank, op.down.columns).to_vec();
        let parts = self.routed(rows, op.choices, (&op.down, op.bias.as_ref()), input)?;
        for (row, parts) in rows.iter_mut().zip(parts) {
            let mut sum = vec![0.0; op.down.rows as usize];
            for (part, &weight) in parts.chunks(sum.len()).zip(&row.values[&op.weights]) {
                add(&mut sum, part, weight);
            }
            self.write(row, op.parts, parts);
            self.write(row, op.out, sum);
        }
        Ok(())
    }
}
