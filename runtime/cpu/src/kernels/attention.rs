//! Attention over one segment of keys, and the merging of segments.
//!
//! A strip of keys is `[key_dim / PER_WORD][16 tokens]` words. A strip of values is
//! `[16 / PER_WORD][value_dim]` words, so at bf16 a word holds one column of two tokens. A state is
//! `value_dim` weighted sums, the largest score and the total weight.

use std::marker::PhantomData;
use std::ops::Range;

use plimsoll_capacity::cpu::{SEGMENT, STRIP, TILE_ROWS, state};

use super::Element;
use super::element::exp2;
use super::tile::{Right, Sides, product, row_tiles};
use crate::isa::{LANES, Simd, prefetch};

/// Some queries against the keys of one segment.
pub struct Segment<'a> {
    /// `[rows][key_dim]`, at the precision.
    pub queries: &'a [u32],
    pub key_dim: usize,
    pub value_dim: usize,
    /// Row `r` sees the first `visible + r / group` keys, at most all of the strips'.
    pub visible: usize,
    pub group: usize,
    /// Every token of these strips has been written, or is zero.
    pub keys: &'a [*const u32],
    pub values: &'a [*const u32],
    /// The strips of keys and of values that this thread will read next.
    pub ahead: [&'a [*const u32]; 2],
    /// Multiplies the scores.
    pub scale: f32,
    /// Merge into the states, which hold the earlier segments, instead of replacing them.
    pub merge: bool,
}

/// Prefetches strips one line after the other: memory serves one stream faster than several.
struct Stream<'a> {
    later: &'a [*const u32],
    /// The words in a strip.
    size: usize,
    next: *const u32,
    left: usize,
}

impl<'a> Stream<'a> {
    #[inline(always)]
    fn new(strips: &'a [*const u32], size: usize) -> Self {
        Stream { later: strips, size, next: std::ptr::null(), left: 0 }
    }

    /// Asks for `C` more lines; returns whether there were any.
    #[inline(always)]
    fn advance<const C: usize>(&mut self) -> bool {
        if self.left < C * LANES {
            let Some((&strip, later)) = self.later.split_first() else { return false };
            (self.next, self.left, self.later) = (strip, self.size, later);
        }
        for line in 0..C {
            prefetch(self.next.wrapping_add(line * LANES).cast());
        }
        (self.next, self.left) = (self.next.wrapping_add(C * LANES), self.left - C * LANES);
        true
    }
}

/// Each strip of keys is one vector of a product's right side.
struct Keys<'a, const PREFETCH: bool> {
    strips: &'a [*const u32],
    depth: usize,
    stream: Stream<'a>,
}

impl<I: Simd, const PREFETCH: bool> Right<I> for Keys<'_, PREFETCH> {
    #[inline(always)]
    unsafe fn each<const C: usize>(
        &mut self,
        first: usize,
        mut step: impl FnMut(usize, [I::V; C]),
    ) {
        let strips: [*const u32; C] = *self.strips.as_ptr().add(first).cast();
        for k in 0..self.depth {
            let mut vectors = [I::splat(0.0); C];
            for (vector, strip) in vectors.iter_mut().zip(strips) {
                *vector = I::load(strip.add(k * LANES).cast());
            }
            if PREFETCH {
                self.stream.advance::<C>();
            }
            step(k, vectors);
        }
    }
}

/// The strips of values, one after the other, are a product's depth.
struct Values<'a, E, const PREFETCH: bool> {
    strips: &'a [*const u32],
    width: usize,
    stream: Stream<'a>,
    element: PhantomData<E>,
}

impl<I: Simd, E: Element, const PREFETCH: bool> Right<I> for Values<'_, E, PREFETCH> {
    #[inline(always)]
    unsafe fn each<const C: usize>(
        &mut self,
        first: usize,
        mut step: impl FnMut(usize, [I::V; C]),
    ) {
        let depth = STRIP / E::PER_WORD;
        for (index, strip) in self.strips.iter().enumerate() {
            for k in 0..depth {
                let mut vectors = [I::splat(0.0); C];
                for (c, vector) in vectors.iter_mut().enumerate() {
                    *vector = I::load(strip.add(k * self.width + (first + c) * LANES).cast());
                }
                if PREFETCH {
                    self.stream.advance::<C>();
                }
                step(index * depth + k, vectors);
            }
        }
    }
}

/// The products of `queries` (`[rows][key_dim]`) with the keys, into `out` (`[rows][SEGMENT]`).
///
/// # Safety
/// [`Simd`]'s contract; there are at most `SEGMENT / STRIP` strips, each valid.
#[inline(always)]
pub unsafe fn score<I: Simd, E: Element>(
    queries: &[u32],
    key_dim: usize,
    keys: &[*const u32],
    out: &mut [f32],
) {
    let depth = key_dim / E::PER_WORD;
    let rows = queries.len() / depth;
    let sides = replacing(queries.as_ptr(), depth, &mut out[..rows * SEGMENT], SEGMENT);
    for tile in row_tiles::<I, TILE_ROWS>(rows) {
        let mut right = Keys::<false> { strips: keys, depth, stream: Stream::new(&[], 0) };
        product::<I, E, TILE_ROWS>(sides.skip(tile.start), tile.len(), &mut right, keys.len());
    }
}

#[inline(always)]
fn replacing(left: *const u32, left_stride: usize, out: &mut [f32], out_stride: usize) -> Sides {
    Sides { left, left_stride, out: out.as_mut_ptr(), out_stride, accumulate: false }
}

/// Reduces one segment from a fresh state for each query. `tile` is scratch of
/// `TILE_ROWS * (2 * SEGMENT + state(value_dim))` values.
///
/// # Safety
/// [`Simd`]'s contract; there are at most `SEGMENT / STRIP` strips of each kind, each valid.
#[inline(always)]
pub unsafe fn attend<I: Simd, E: Element>(job: &Segment, states: &mut [f32], tile: &mut [f32]) {
    for rows in row_tiles::<I, TILE_ROWS>(job.queries.len() * E::PER_WORD / job.key_dim) {
        // The first tile prefetches the next segment, so that the others are left alone.
        if rows.start == 0 {
            attend_tile::<I, E, true>(job, rows, states, tile);
        } else {
            attend_tile::<I, E, false>(job, rows, states, tile);
        }
    }
}

#[inline(always)]
unsafe fn attend_tile<I: Simd, E: Element, const PREFETCH: bool>(
    job: &Segment,
    rows: Range<usize>,
    states: &mut [f32],
    tile: &mut [f32],
) {
    let (depth, width, size) = (job.key_dim / E::PER_WORD, job.value_dim, state(job.value_dim));
    let (scores, tile) = tile.split_at_mut(TILE_ROWS * SEGMENT);
    let (weights, fresh) = tile.split_at_mut(TILE_ROWS * SEGMENT);
    let weights = weights.as_mut_ptr().cast::<u32>();
    let scale = job.scale * std::f32::consts::LOG2_E;
    let mut visible = [job.keys.len() * STRIP; TILE_ROWS];
    if job.visible < job.keys.len() * STRIP {
        for (visible, row) in visible.iter_mut().zip(rows.clone()) {
            *visible = (job.visible + row / job.group).min(*visible);
        }
    }
    let visible = &visible[..rows.len()];
    let strips = visible[rows.len() - 1].div_ceil(STRIP);
    let states = &mut states[rows.start * size..rows.end * size];
    let target = if job.merge { &mut fresh[..states.len()] } else { &mut *states };

    let sides = replacing(job.queries.as_ptr().add(rows.start * depth), depth, scores, SEGMENT);
    let stream = Stream::new(job.ahead[0], STRIP * depth);
    let mut keys = Keys::<PREFETCH> { strips: &job.keys[..strips], depth, stream };
    product::<I, E, TILE_ROWS>(sides, rows.len(), &mut keys, strips);
    while PREFETCH && keys.stream.advance::<1>() {}

    let mut largest = [0.0; TILE_ROWS];
    for (row, &count) in visible.iter().enumerate() {
        largest[row] = maximum::<I>(scores.as_ptr().add(row * SEGMENT), count) * scale;
    }
    for (row, &count) in visible.iter().enumerate() {
        let (from, to) = (scores.as_ptr().add(row * SEGMENT), weights.add(row * SEGMENT));
        target[row * size + width] = largest[row];
        target[row * size + width + 1] =
            weigh::<I, E>(from, to, count, strips, scale, largest[row]);
    }

    let stream = Stream::new(job.ahead[1], STRIP * width / E::PER_WORD);
    let mut values = Values::<E, PREFETCH> {
        strips: &job.values[..strips],
        width,
        stream,
        element: PhantomData,
    };
    product::<I, E, TILE_ROWS>(
        replacing(weights, SEGMENT, target, size),
        rows.len(),
        &mut values,
        width / LANES,
    );
    while PREFETCH && values.stream.advance::<1>() {}
    if job.merge {
        for (state, fresh) in states.chunks_exact_mut(size).zip(fresh.chunks_exact(size)) {
            merge::<I>(state, fresh);
        }
    }
}

/// The largest of `count` scores, of which there is at least one.
#[inline(always)]
unsafe fn maximum<I: Simd>(scores: *const f32, count: usize) -> f32 {
    let last = (count - 1) / LANES * LANES;
    let mut best = I::keep(I::load(scores.add(last)), count - last, I::splat(f32::NEG_INFINITY));
    for at in (0..last).step_by(LANES) {
        best = I::max(best, I::load(scores.add(at)));
    }
    I::largest(best)
}

/// Writes the weights of `count` scores, then zeros to the end of `strips` strips; returns their
/// total. Hidden keys are replaced, not multiplied by zero, and their zeros change no sum.
#[inline(always)]
unsafe fn weigh<I: Simd, E: Element>(
    scores: *const f32,
    weights: *mut u32,
    count: usize,
    strips: usize,
    scale: f32,
    largest: f32,
) -> f32 {
    let (scale, shift, zero) = (I::splat(scale), I::splat(-largest), I::splat(0.0));
    let mut total = zero;
    for at in (0..strips * STRIP).step_by(2 * LANES) {
        let mut low = E::exp2::<I>(I::mul_add(I::load(scores.add(at)), scale, shift));
        let mut high = E::exp2::<I>(I::mul_add(I::load(scores.add(at + LANES)), scale, shift));
        if at + 2 * LANES > count {
            low = I::keep(low, count.saturating_sub(at), zero);
            high = I::keep(high, count.saturating_sub(at + LANES), zero);
        }
        total = I::add(total, I::add(low, high));
        E::store::<I>(weights.add(at / E::PER_WORD), low, high);
    }
    I::sum(total)
}

/// Merges the next segment's state into that of the segments before it.
///
/// # Safety
/// [`Simd`]'s contract.
#[inline(always)]
pub unsafe fn merge<I: Simd>(state: &mut [f32], next: &[f32]) {
    let (dim, next) = (state.len() - LANES, &next[..state.len()]);
    let largest = state[dim].max(next[dim]);
    let old = exp2::<I>(I::splat(state[dim] - largest));
    let new = exp2::<I>(I::splat(next[dim] - largest));
    for (to, from) in state[..dim].chunks_exact_mut(LANES).zip(next.chunks_exact(LANES)) {
        let sum = I::mul_add(I::load(to.as_ptr()), old, I::mul(I::load(from.as_ptr()), new));
        I::store(to.as_mut_ptr(), sum);
    }
    let mut total = [0.0; LANES];
    let added = I::mul(I::splat(next[dim + 1]), new);
    I::store(total.as_mut_ptr(), I::mul_add(I::splat(state[dim + 1]), old, added));
    (state[dim], state[dim + 1]) = (largest, total[0]);
}

/// Divides a state's sums by its total, into `out` at the precision.
///
/// # Safety
/// [`Simd`]'s contract.
#[inline(always)]
pub unsafe fn finish<I: Simd, E: Element>(state: &[f32], out: &mut [u32]) {
    let dim = state.len() - LANES;
    let scale = I::splat(state[dim + 1].recip());
    let out = out.chunks_exact_mut(2 * LANES / E::PER_WORD);
    for (from, to) in state[..dim].chunks_exact(2 * LANES).zip(out) {
        let (low, high) = (I::load(from.as_ptr()), I::load(from.as_ptr().add(LANES)));
        E::store::<I>(to.as_mut_ptr(), I::mul(low, scale), I::mul(high, scale));
    }
}
