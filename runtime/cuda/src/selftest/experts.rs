//! Twins of routing and of the experts' matmuls.

use std::collections::BTreeSet;

use plimsoll_cuda_program::meaning::{Input, Meaning, Route};
use plimsoll_cuda_program::{Matrix, Values};
use plimsoll_engine::backend::Fault;

use super::attention::regret;
use super::bench::{Comparison, Table, Trial, dot};
use super::linear::{COLUMNS, ROWS, silu};

/// Each row's experts, and their weights.
struct Routing {
    choices: Vec<Vec<u32>>,
    weights: Table,
}

impl Routing {
    fn read(trial: &Trial, op: &Route) -> Result<Routing, Fault> {
        let active = op.choices.width;
        let choices = trial.read_words(op.choices.offset, trial.rows() as u64 * active)?;
        Ok(Routing {
            choices: choices.chunks(active as usize).map(<[u32]>::to_vec).collect(),
            weights: (0..trial.rows())
                .map(|row| trial.read(&op.weights, row))
                .collect::<Result<_, _>>()?,
        })
    }

    /// Starts a trial of a later op by running its layer's routing on random logits.
    fn prepare(trial: &mut Trial) -> Result<Routing, Fault> {
        let block = trial.program().block(trial.placement.layer.expect("experts are in layers"));
        let routing = block.ops.iter().find_map(|op| match &op.meaning {
            Meaning::Route(route) => Some((op, route)),
            _ => None,
        });
        let (op, route) = routing.expect("experts follow their routing");
        trial.plan_rows(0)?;
        trial.begin()?;
        trial.fill(&route.logits)?;
        trial.run_op(op)?;
        Routing::read(trial, route)
    }
}

pub fn route(trial: &mut Trial, op: &Route) -> Result<f64, Fault> {
    trial.plan_rows(0)?;
    trial.begin()?;
    let logits = trial.fill(&op.logits)?;
    trial.run()?;
    let Routing { choices, weights } = Routing::read(trial, op)?;
    let bias = op.bias.map(|bias| trial.vector(bias, op.logits.width)).transpose()?;
    let (mut comparison, mut error) = (Comparison::default(), 0f64);
    for ((logits, choices), weights) in logits.iter().zip(&choices).zip(&weights) {
        let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
        let score =
            |logit: &f32| logit.exp() / if bias.is_some() { 1.0 + logit.exp() } else { total };
        let scores: Vec<f32> = logits.iter().map(score).collect();
        let mut biased = scores.clone();
        biased.iter_mut().zip(bias.iter().flatten()).for_each(|(score, bias)| *score += bias);
        error = error.max(regret(&biased, choices, op.choices.width as usize));
        let chosen: Vec<f32> =
            choices.iter().filter_map(|&expert| scores.get(expert as usize).copied()).collect();
        let factor = op.scale / if op.normalise { chosen.iter().sum() } else { 1.0 };
        weights
            .iter()
            .zip(chosen)
            .for_each(|(&found, score)| comparison.push(found, score * factor));
    }
    Ok(error.max(comparison.error()))
}

pub fn up(trial: &mut Trial, input: &Input, matrix: &Matrix, out: &Values) -> Result<f64, Fault> {
    let Routing { choices, .. } = Routing::prepare(trial)?;
    let rows = trial.fill(&input.values)?;
    let rows = trial.normalised(rows, input.norm)?;
    trial.run()?;
    let width = matrix.rows as usize / 2;
    let used = Vec::from_iter(BTreeSet::from_iter(choices.iter().flatten().copied()));
    let mut comparison = Comparison::default();
    for expert in trial.some(used.len(), 3).into_iter().map(|index| used[index]) {
        let columns = trial.some(width, COLUMNS / 4);
        let both = columns.iter().flat_map(|&column| [column, width + column]);
        let weights = trial.weights(matrix, expert as usize, both)?;
        let slot =
            |row: usize| Some((row, choices[row].iter().position(|&chosen| chosen == expert)?));
        let items: Vec<_> = (0..rows.len()).filter_map(slot).collect();
        for (row, slot) in trial.some(items.len(), ROWS).into_iter().map(|index| items[index]) {
            let found = trial.read(out, row)?;
            for &column in &columns {
                let [gate, up] = [column, width + column].map(|at| dot(&rows[row], &weights[&at]));
                comparison.push(found[slot * width + column], silu(gate) * up);
            }
        }
    }
    Ok(comparison.error())
}

pub fn down(
    trial: &mut Trial,
    input: &Values,
    matrix: &Matrix,
    residual: &Values,
) -> Result<f64, Fault> {
    let Routing { choices, weights } = Routing::prepare(trial)?;
    let (rows, before) = (trial.fill(input)?, trial.fill(residual)?);
    trial.run()?;
    let mut comparison = Comparison::default();
    for row in trial.some(rows.len(), 4) {
        let columns = trial.some(matrix.rows as usize, COLUMNS / 4);
        let mut wanted = vec![0.0; columns.len()];
        let parts = rows[row].chunks(matrix.columns as usize);
        for ((&expert, weight), part) in choices[row].iter().zip(&weights[row]).zip(parts) {
            let down = trial.weights(matrix, expert as usize, columns.iter().copied())?;
            wanted
                .iter_mut()
                .zip(down.values())
                .for_each(|(sum, down)| *sum += weight * dot(part, down));
        }
        let found = trial.read(residual, row)?;
        for (column, wanted) in columns.into_iter().zip(wanted) {
            comparison.push(found[column] - before[row][column], wanted);
        }
    }
    Ok(comparison.error())
}
