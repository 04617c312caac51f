//! Twins of the embedding and of the dense matmuls.

use plimsoll_cuda_program::meaning::{Epilogue, Linear, Norm, Rope};
use plimsoll_cuda_program::{Matrix, Values};
use plimsoll_engine::backend::Fault;
use plimsoll_engine::step::{Pick, Sample};

use super::bench::{Comparison, Table, Trial, dot, rms_norm, rotate, rounded};

/// How many rows and how many columns of a product are compared at start-up.
pub const ROWS: usize = 40;
pub const COLUMNS: usize = 32;

pub fn silu(value: f32) -> f32 {
    value / (1.0 + (-value).exp())
}

pub fn embed(trial: &mut Trial, table: &Matrix, out: &Values) -> Result<f64, Fault> {
    trial.plan_rows(0)?;
    trial.begin()?;
    trial.run()?;
    let wanted = trial.weights(table, 0, trial.step.tokens.iter().map(|&token| token as usize))?;
    let mut comparison = Comparison::default();
    for (row, &token) in trial.step.tokens.iter().enumerate() {
        comparison.extend(&trial.read(out, row)?, &wanted[&(token as usize)]);
    }
    Ok(comparison.error())
}

/// A sample of the step's `row`, with nothing asked of it.
pub fn plain_sample(trial: &Trial, row: usize) -> Sample {
    let (row, span) = (row as u32, trial.places()[row].0 as u32);
    Sample { row, span, pick: Pick::Given(0), adjustments: 0..0, mask: None, logprobs: None }
}

/// A matmul's twin, for some of its columns.
struct Product {
    weights: std::collections::BTreeMap<usize, (Vec<f32>, f32)>,
}

impl Product {
    fn new(
        trial: &Trial,
        op: &Linear,
        columns: impl IntoIterator<Item = usize>,
    ) -> Result<Product, Fault> {
        let bias =
            op.bias.as_ref().map(|bias| trial.vector(bias.address, bias.length())).transpose()?;
        let bias = |column| {
            bias.as_ref().map_or(0.0, |bias| bias[op.matrix.order.place(column as u64) as usize])
        };
        let weights = trial.weights(&op.matrix, 0, columns)?.into_iter();
        Ok(Product {
            weights: weights.map(|(column, row)| (column, (row, bias(column)))).collect(),
        })
    }

    fn at(&self, input: &[f32], column: usize) -> f32 {
        let (weights, bias) = &self.weights[&column];
        dot(input, weights) + bias
    }
}

pub fn linear(trial: &mut Trial, op: &Linear) -> Result<f64, Fault> {
    // A row that is not sampled shows whether the right ones are gathered.
    let skipped = usize::from(op.sampled && trial.size < trial.program().chunk);
    trial.size += skipped as u32;
    trial.plan_rows(13)?;
    let skipped = skipped.min(trial.rows() - 1);
    if op.sampled {
        trial.step.samples = (skipped..trial.rows()).map(|row| plain_sample(trial, row)).collect();
    }
    trial.begin()?;
    let input = trial.fill(&op.input.values)?.split_off(skipped);
    let input = trial.normalised(input, op.input.norm)?;
    if let Epilogue::Qkv { head_dim, norms, rope } = &op.epilogue {
        return qkv(trial, op, &input, *head_dim as usize, norms.as_ref(), rope);
    }
    let before = if op.epilogue == Epilogue::Add { trial.fill(&op.out)? } else { Vec::new() };
    trial.run()?;

    let gated = op.epilogue == Epilogue::SwiGlu;
    let width = op.matrix.rows as usize / if gated { 2 } else { 1 };
    let columns = trial.some(width, COLUMNS);
    let ups = columns.iter().filter(|_| gated).map(|column| width + column);
    let product = Product::new(trial, op, columns.iter().copied().chain(ups))?;
    let mut comparison = Comparison::default();
    for row in trial.some(input.len(), ROWS) {
        let found = trial.read(&op.out, row)?;
        for &column in &columns {
            let sum = product.at(&input[row], column);
            match op.epilogue {
                Epilogue::Add => comparison.push(found[column] - before[row][column], sum),
                Epilogue::SwiGlu => comparison
                    .push(found[column], silu(sum) * product.at(&input[row], width + column)),
                _ => comparison.push(found[column], sum),
            }
        }
    }
    Ok(comparison.error())
}

fn qkv(
    trial: &mut Trial,
    op: &Linear,
    input: &Table,
    head_dim: usize,
    norms: Option<&[Norm; 2]>,
    rope: &Rope,
) -> Result<f64, Fault> {
    trial.fill_cache(false)?;
    trial.run()?;
    let (cached, places) = (trial.cached_rows()?, trial.places());
    let (queries, all) = (op.out.width as usize / head_dim, op.matrix.rows as usize / head_dim);
    let turned = queries + (all - queries) / 2;
    let rows = trial.some(input.len(), ROWS / 2);
    let mut comparison = Comparison::default();
    // A query, the last key and the last value, at the least.
    for head in trial.some(all, 2).into_iter().chain([turned - 1]) {
        let columns = head * head_dim..(head + 1) * head_dim;
        let product = Product::new(trial, op, columns.clone())?;
        let norm = norms.filter(|_| head < turned).map(|both| both[usize::from(head >= queries)]);
        let gain = norm.map(|norm| trial.vector(norm.gain, head_dim as u64)).transpose()?;
        for &row in &rows {
            let mut wanted: Vec<f32> =
                columns.clone().map(|column| product.at(&input[row], column)).collect();
            if let Some((gain, norm)) = gain.as_ref().zip(norm) {
                rms_norm(&mut wanted, gain, norm.eps);
            }
            if head < turned {
                rotate(&mut wanted, rope, places[row].1);
            }
            let found = [trial.read(&op.out, row)?, cached[row].clone()].concat();
            comparison.extend(&found[columns.clone()], &wanted);
        }
    }
    Ok(comparison.error())
}

pub fn per_head(
    trial: &mut Trial,
    input: &Values,
    matrix: &Matrix,
    rope: Option<&Rope>,
    out: &Values,
) -> Result<f64, Fault> {
    trial.plan_rows(13)?;
    trial.begin()?;
    let rows = trial.fill(input)?;
    trial.run()?;
    let (heads, precision, places) =
        (matrix.count as usize, trial.program().precision, trial.places());
    let (mut products, mut turns) = (Comparison::default(), Comparison::default());
    for head in trial.some(heads, 3) {
        let columns = trial.some(matrix.rows as usize, COLUMNS);
        let weights = trial.weights(matrix, head, columns)?;
        for row in trial.some(rows.len(), ROWS / 2) {
            let own = |row: &[f32]| row[head * row.len() / heads..][..row.len() / heads].to_vec();
            let (mut given, found) = (own(&rows[row]), own(&trial.read(out, row)?));
            let mut rest = given.split_off(matrix.columns as usize);
            given.iter_mut().for_each(|value| *value = rounded(precision, *value));
            weights
                .iter()
                .for_each(|(&column, weights)| products.push(found[column], dot(&given, weights)));
            if let Some(rope) = rope {
                rotate(&mut rest, rope, places[row].1);
                turns.extend(&found[matrix.rows as usize..], &rest);
            }
        }
    }
    Ok(rope.map_or(products.error(), |_| products.error().max(turns.error())))
}
