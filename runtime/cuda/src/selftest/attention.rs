//! Twins of attention, of what writes its cache, and of the indexer.

use plimsoll_cuda_program::meaning::{Attention, Rope, Select, StoreRow};
use plimsoll_cuda_program::{Program, Values};
use plimsoll_engine::backend::{Depth, Fault};

use super::bench::{Comparison, Trial, dot, rms_norm, rotate, rounded, unless};

pub fn angles(trial: &mut Trial, rope: &Rope, out: &Values) -> Result<f64, Fault> {
    // The end of the window, where angles are largest. No page is touched, so one stands for all.
    let Program { context, page, .. } = *trial.program();
    let rows = trial.size.min(context);
    trial.plan(&[(0, rows)])?;
    let (step, window) = (&mut trial.step, context.div_ceil(page));
    step.pages = vec![step.pages[0]; window as usize];
    (step.spans[0].position, step.spans[0].pages) = (context - rows, 0..window);
    trial.begin()?;
    let mut comparison = Comparison::default();
    for (row, (_, position)) in trial.places().into_iter().enumerate() {
        let mut wanted = [1.0, 0.0].repeat(rope.frequencies.len());
        rotate(&mut wanted, &Rope { neighbours: true, ..rope.clone() }, position);
        comparison.extend(&trial.read(out, row)?, &wanted);
    }
    Ok(comparison.error())
}

pub fn attention(trial: &mut Trial, op: &Attention) -> Result<f64, Fault> {
    // Rows straddle the end of a segment: the first, or one of the longer kind. With a selection,
    // some rows see every key and some do not.
    let boundary = match (op.selection, trial.bench.depth) {
        (Some(selection), _) => selection.width as u32,
        (None, Depth::StartUp) => 128,
        (None, Depth::Full) => 2304,
    };
    trial.plan_rows((boundary + 7).saturating_sub(trial.size / 2))?;
    trial.begin()?;
    let (caches, queries, places) =
        (trial.fill_cache(true)?, trial.fill(&op.query)?, trial.places());
    let mut keys: Vec<Vec<u32>> =
        places.iter().map(|&(_, position)| (0..=position).collect()).collect();
    if let Some(selection) = op.selection {
        for (row, keys) in (0..).zip(&mut keys) {
            while keys.len() as u64 > selection.width {
                keys.remove(trial.bench.below(keys.len() as u64) as usize);
            }
            trial.write_words(selection.offset + 4 * row * selection.stride, keys)?;
        }
    }
    trial.run()?;

    let (key_dim, value_dim) = (op.key_dim as usize, op.value_dim as usize);
    let mut error = 0f64;
    for row in trial.some(queries.len(), 8) {
        let found = trial.read(&op.out, row)?;
        let cached = || keys[row].iter().map(|&key| &caches[places[row].0][key as usize]);
        // An average of more values is smaller, so each row has its own scale.
        let mut comparison = Comparison::default();
        for head in trial.some(op.heads as usize, 4) {
            let (query, kv_head) = (
                &queries[row][head * key_dim..][..key_dim],
                head / (op.heads / op.kv_heads) as usize,
            );
            let score = |cached: &Vec<f32>| {
                f64::from(dot(query, &cached[kv_head * key_dim..]) * op.scale).exp()
            };
            let weights: Vec<f64> = cached().map(score).collect();
            let total: f64 = weights.iter().sum();
            let mut wanted = vec![0.0; value_dim];
            for (cached, weight) in cached().zip(weights) {
                let values = &cached[op.value_start as usize + kv_head * value_dim..];
                wanted
                    .iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum += (weight / total) as f32 * value);
            }
            comparison.extend(&found[head * value_dim..], &wanted);
        }
        error = error.max(comparison.error());
    }
    Ok(error)
}

pub fn store_row(trial: &mut Trial, op: &StoreRow) -> Result<f64, Fault> {
    trial.plan_rows(15)?;
    trial.begin()?;
    // An index key joins a row that is already stamped.
    trial.fill_cache(op.start > 0)?;
    let rows = trial.fill(&op.input)?;
    trial.run()?;
    let gain = trial.vector(op.norm.gain, op.normed)?;
    let bias = op.bias.map(|bias| trial.vector(bias, op.normed)).transpose()?;
    let mut comparison = Comparison::default();
    for ((mut wanted, found), (_, position)) in
        rows.into_iter().zip(trial.cached_rows()?).zip(trial.places())
    {
        let normed = &mut wanted[..op.normed as usize];
        if bias.is_some() {
            let mean = normed.iter().sum::<f32>() / normed.len() as f32;
            normed.iter_mut().for_each(|value| *value -= mean);
        }
        rms_norm(normed, &gain, op.norm.eps);
        normed.iter_mut().zip(bias.iter().flatten()).for_each(|(value, bias)| *value += bias);
        rotate(&mut wanted[op.turned as usize..], &op.rope, position);
        comparison.extend(&found[op.start as usize..], &wanted);
    }
    Ok(comparison.error())
}

/// By how much the best score that was left out beats the worst of the `chosen`, as a share of a
/// typical score. Infinite unless `wanted` were chosen, in ascending order.
pub fn regret(scores: &[f32], chosen: &[u32], wanted: usize) -> f64 {
    let valid = chosen.len() == wanted
        && chosen.is_sorted_by(|one, next| one < next)
        && chosen.iter().all(|&index| (index as usize) < scores.len());
    let (mut worst_kept, mut best_left) = (f32::INFINITY, f32::NEG_INFINITY);
    for (index, &score) in (0..).zip(scores) {
        match chosen.binary_search(&index) {
            Ok(_) => worst_kept = worst_kept.min(score),
            Err(_) => best_left = best_left.max(score),
        }
    }
    let typical = (dot(scores, scores) / scores.len() as f32).sqrt();
    f64::from(((best_left - worst_kept) / typical).max(0.0)).max(unless(valid))
}

pub fn select(trial: &mut Trial, op: &Select) -> Result<f64, Fault> {
    let top_k = op.out.width as usize;
    trial.plan_rows(op.out.width as u32 + 300)?;
    trial.begin()?;
    let (caches, places) = (trial.fill_cache(true)?, trial.places());
    let (queries, weights) = (trial.fill(&op.query)?, trial.fill(&op.weights)?);
    trial.run()?;
    let (head_dim, precision) =
        ((op.query.width / op.weights.width) as usize, trial.program().precision);
    let mut error = 0f64;
    // The last row is a span of its own, with too few keys to choose among.
    for row in trial.some(queries.len(), 3).into_iter().chain(queries.len().checked_sub(2)) {
        let ((span, position), mut query) = (places[row], queries[row].clone());
        query.chunks_mut(head_dim).for_each(|head| rotate(head, &op.rope, position));
        query.iter_mut().for_each(|value| *value = rounded(precision, *value));
        let score = |cached: &Vec<f32>| {
            let relu = |head| dot(head, &cached[op.key_start as usize..]).max(0.0);
            dot(&query.chunks(head_dim).map(relu).collect::<Vec<_>>(), &weights[row])
        };
        let scores: Vec<f32> = caches[span][..=position as usize].iter().map(score).collect();
        let wanted = top_k.min(scores.len());
        let chosen =
            trial.read_words(op.out.offset + 4 * row as u64 * op.out.stride, wanted as u64)?;
        error = error.max(regret(&scores, &chosen, wanted));
    }
    Ok(error)
}
