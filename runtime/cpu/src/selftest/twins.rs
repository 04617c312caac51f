//! Each kernel's plain twin: its formula, in f64, with no tiles and no tricks.

use crate::Pairing;

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Each row of `left` with each row of `right`.
pub fn products(left: &[f32], right: &[f32], depth: usize) -> Vec<f64> {
    left.chunks(depth).flat_map(|a| right.chunks(depth).map(move |b| dot(a, b))).collect()
}

/// Each 32 values as the nearest multiples of their largest magnitude over 127. It is in f32, since
/// that decides the ties.
pub fn quantise(values: &[f32]) -> Vec<f32> {
    let group = |group: &[f32; 32]| {
        let largest = group.iter().map(|value| value.abs()).fold(f32::MIN_POSITIVE, f32::max);
        group.map(|value| (value * (127.0 / largest)).round_ties_even() * largest / 127.0)
    };
    values.as_chunks().0.iter().flat_map(group).collect()
}

/// One query over as many keys as are given.
pub fn attention(
    query: &[f32],
    keys: &[f32],
    values: &[f32],
    value_dim: usize,
    scale: f32,
) -> Vec<f64> {
    let scores = products(query, keys, query.len());
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<_> =
        scores.iter().map(|score| ((score - largest) * f64::from(scale)).exp()).collect();
    let total: f64 = weights.iter().sum();
    let column = |column: usize| {
        let terms = weights.iter().zip(values.chunks(value_dim));
        terms.map(|(weight, row)| weight * f64::from(row[column])).sum::<f64>() / total
    };
    (0..value_dim).map(column).collect()
}

pub fn normalise(row: &[f32], gain: &[f32], eps: f32) -> Vec<f64> {
    let size = (dot(row, row) / row.len() as f64 + f64::from(eps)).sqrt();
    row.iter().zip(gain).map(|(&value, &gain)| f64::from(value) / size * f64::from(gain)).collect()
}

/// `angles` holds the cosines, then the sines.
pub fn rotate(row: &[f32], angles: &[f32], pairing: Pairing) -> Vec<f64> {
    let mut out: Vec<f64> = row.iter().copied().map(f64::from).collect();
    let pairs = angles.len() / 2;
    for pair in 0..pairs {
        let (x, y) = match pairing {
            Pairing::Halves => (pair, pair + pairs),
            Pairing::Neighbours => (2 * pair, 2 * pair + 1),
        };
        let (cos, sin) = (f64::from(angles[pair]), f64::from(angles[pairs + pair]));
        (out[x], out[y]) = (out[x] * cos - out[y] * sin, out[y] * cos + out[x] * sin);
    }
    out
}

pub fn swiglu(gates: &[f32], ups: &[f32]) -> Vec<f64> {
    let silu = |gate: f64| gate / (1.0 + (-gate).exp());
    gates.iter().zip(ups).map(|(&gate, &up)| silu(gate.into()) * f64::from(up)).collect()
}

/// `sum + weight * change(row)`.
pub fn add(sum: &[f32], row: &[f32], weight: f32, change: fn(f32) -> f32) -> Vec<f64> {
    let added = |(&sum, &value)| f64::from(sum) + f64::from(weight) * f64::from(change(value));
    sum.iter().zip(row).map(added).collect()
}
