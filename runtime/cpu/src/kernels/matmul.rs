//! Rows times packed panels.
//!
//! A plain panel is `[depth][32]` words. A quantised one is `[inputs / 32]` blocks, each its scales
//! and then `[32 inputs][32 outputs]` bytes. A quantised weight stands for `value * scale`, rounded
//! to the precision, whether it is expanded in registers or into a plain panel first.

use plimsoll_capacity::cpu::{Format, LINE, PANEL, TILE_ROWS};

use super::tile::{Right, Sides, product, row_tiles};
use super::{Bf16, Element};
use crate::compact;
use crate::isa::{FP8_SHIFT, LANES, Simd, prefetch};

/// Memory that the thread will read next. A kernel prefetches it evenly over its own running time,
/// so that the memory bus works while the multipliers do.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: *const u8,
    pub bytes: usize,
}

/// A prefetch stream's position, and how far it moves at each call.
struct Stream {
    next: *const u8,
    stride: usize,
}

impl Stream {
    /// Covers `ahead` in `calls` calls, or as much of its start as that many lines do.
    #[inline(always)]
    fn new(ahead: Ahead, calls: usize) -> Stream {
        Stream { next: ahead.start, stride: ahead.bytes.div_ceil(calls).min(LINE) }
    }

    #[inline(always)]
    fn advance(&mut self) {
        prefetch(self.next);
        self.next = self.next.wrapping_add(self.stride);
    }
}

/// `rows` rows of `inputs` values times `panels` consecutive panels.
#[derive(Clone, Copy)]
pub struct Product {
    pub sides: Sides,
    pub rows: usize,
    pub inputs: usize,
    pub right: *const u8,
    pub panels: usize,
    pub ahead: Ahead,
}

struct PlainPanels {
    start: *const f32,
    depth: usize,
    stream: Stream,
}

impl<I: Simd> Right<I> for PlainPanels {
    #[inline(always)]
    unsafe fn each<const C: usize>(
        &mut self,
        first: usize,
        mut step: impl FnMut(usize, [I::V; C]),
    ) {
        let panel = self.depth * PANEL;
        let start = self.start.add(first / 2 * panel + first % 2 * LANES);
        for k in 0..self.depth {
            let mut vectors = [I::splat(0.0); C];
            for (c, vector) in vectors.iter_mut().enumerate() {
                *vector = I::load(start.add(c / 2 * panel + k * PANEL + c % 2 * LANES));
                self.stream.advance();
            }
            step(k, vectors);
        }
    }
}

/// # Safety
/// [`Simd`]'s contract; `job`'s pointers are valid for its sizes, and its panels are plain.
#[inline(always)]
pub unsafe fn multiply<I: Simd, E: Element>(job: &Product) {
    let (depth, vectors) = (job.inputs / E::PER_WORD, 2 * job.panels);
    let tiles = row_tiles::<I, TILE_ROWS>(job.rows);
    let stream = Stream::new(job.ahead, tiles.len() * depth * vectors);
    let mut right = PlainPanels { start: job.right.cast(), depth, stream };
    for tile in tiles {
        product::<I, E, TILE_ROWS>(job.sides.skip(tile.start), tile.len(), &mut right, vectors);
    }
}

/// Panels in the form of [`compact`].
struct CompactPanels {
    start: *const u8,
    inputs: usize,
    stream: Stream,
}

impl<I: Simd> Right<I> for CompactPanels {
    #[inline(always)]
    unsafe fn each<const C: usize>(
        &mut self,
        first: usize,
        mut step: impl FnMut(usize, [I::V; C]),
    ) {
        let (size, header) =
            (compact::panel_bytes(self.inputs), compact::header_bytes(self.inputs));
        let panels = [0, 1].map(|panel| self.start.wrapping_add((first / 2 + panel) * size));
        let mut spare =
            panels.map(|panel| panel.wrapping_add(header + self.inputs / 4 * compact::GROUP));
        for group in 0..self.inputs / 4 {
            let lines = header + group * compact::GROUP;
            let mut high = [[I::splat(0.0); 2]; 2];
            for (index, &panel) in panels.iter().enumerate().take(C.div_ceil(2)) {
                let bytes = I::load(panel.add(lines + 2 * LINE).cast());
                let marks = *panel.add(compact::TABLE + group / compact::GROUPS_A_BLOCK);
                high[index] = [I::look_up(panel, bytes, false), I::look_up(panel, bytes, true)];
                if marks >> (group % compact::GROUPS_A_BLOCK) & 1 == 1 {
                    std::hint::cold_path();
                    high[index] = [bytes, I::load(spare[index].cast())];
                    spare[index] = spare[index].add(LINE);
                }
            }
            #[allow(clippy::needless_range_loop)]
            for word in 0..2 {
                let mut vectors = [I::splat(0.0); C];
                for (c, vector) in vectors.iter_mut().enumerate() {
                    let low = I::load(panels[c / 2].add(lines + word * LINE).cast());
                    let [left, right] = I::interleave(low, high[c / 2][word]);
                    *vector = if (if C == 1 { first } else { c }) % 2 == 0 { left } else { right };
                    self.stream.advance();
                }
                step(2 * group + word, vectors);
            }
        }
    }
}

/// The most rows in a tile whose weights are decoded in registers, which leaves fewer for sums.
const DECODING_ROWS: usize = 4;

/// `job` with its right side decoded in registers, anew for each tile.
#[inline(always)]
unsafe fn multiply_decoding<I: Simd, R: Right<I>>(job: &Product, right: impl FnOnce(Stream) -> R) {
    let (tiles, vectors) = (row_tiles::<I, DECODING_ROWS>(job.rows), 2 * job.panels);
    let mut right = right(Stream::new(job.ahead, tiles.len() * job.inputs / 2 * vectors));
    for tile in tiles {
        product::<I, Bf16, DECODING_ROWS>(
            job.sides.skip(tile.start),
            tile.len(),
            &mut right,
            vectors,
        );
    }
}

/// # Safety
/// As [`multiply`], but the panels are compact and the rows bf16.
#[inline(always)]
pub unsafe fn multiply_compact<I: Simd>(job: &Product) {
    multiply_decoding::<I, _>(job, |stream| CompactPanels {
        start: job.right,
        inputs: job.inputs,
        stream,
    });
}

/// Turns one compact panel into the plain one that fills `plain`.
///
/// # Safety
/// [`Simd`]'s contract; `panel` is what [`compact::compress`] made of a panel of that size.
#[inline(always)]
pub unsafe fn restore<I: Simd>(panel: *const u8, plain: &mut [u32]) {
    let stream = Stream::new(Ahead { start: panel, bytes: 0 }, 1);
    let mut right = CompactPanels { start: panel, inputs: plain.len() * 2 / PANEL, stream };
    Right::<I>::each::<2>(
        &mut right,
        0,
        #[inline(always)]
        |k, [left, right]| {
            I::store(plain.as_mut_ptr().add(k * PANEL).cast(), left);
            I::store(plain.as_mut_ptr().add(k * PANEL + LANES).cast(), right);
        },
    );
}

const INT8_BLOCK: usize = Format::Int8.block(2);
const INT8_SCALES: usize = INT8_BLOCK - PANEL * PANEL;

struct Int8Panels {
    start: *const u8,
    blocks: usize,
    stream: Stream,
}

impl<I: Simd> Right<I> for Int8Panels {
    #[inline(always)]
    unsafe fn each<const C: usize>(
        &mut self,
        first: usize,
        mut step: impl FnMut(usize, [I::V; C]),
    ) {
        let panel = self.blocks * INT8_BLOCK;
        for block in 0..self.blocks {
            let start = self.start.add(first / 2 * panel + block * INT8_BLOCK);
            let column = |c: usize| (first % 2 + c % 2) * LANES;
            let mut scales = [I::splat(0.0); C];
            for (c, scale) in scales.iter_mut().enumerate() {
                *scale = I::from_bf16(start.add(c / 2 * panel).cast::<u16>().add(column(c)));
            }
            for k in 0..PANEL / 2 {
                let mut vectors = scales;
                for (c, vector) in vectors.iter_mut().enumerate() {
                    let at = start.add(c / 2 * panel + INT8_SCALES + 2 * k * PANEL + column(c));
                    let even = I::mul(I::from_i8(at.cast()), *vector);
                    *vector = I::pair(even, I::mul(I::from_i8(at.add(PANEL).cast()), *vector));
                    self.stream.advance();
                }
                step(block * PANEL / 2 + k, vectors);
            }
        }
    }
}

/// # Safety
/// As [`multiply`], but the panels are int8 and the rows bf16.
#[inline(always)]
pub unsafe fn multiply_int8<I: Simd>(job: &Product) {
    multiply_decoding::<I, _>(job, |stream| Int8Panels {
        start: job.right,
        blocks: job.inputs / PANEL,
        stream,
    });
}

/// Turns whole quantised blocks into plain ones.
///
/// # Safety
/// [`Simd`]'s contract.
#[inline(always)]
pub unsafe fn expand<I: Simd, E: Element>(format: Format, blocks: &[u8], plain: &mut [u32]) {
    let element = 4 / E::PER_WORD;
    let plain = plain.chunks_exact_mut(PANEL * PANEL / E::PER_WORD);
    for (block, plain) in blocks.chunks_exact(format.block(element)).zip(plain) {
        let (scales, values) = block.split_at(block.len() - PANEL * PANEL);
        for column in [0, LANES] {
            let scale = match format {
                Format::Fp8 => I::splat(scales.as_ptr().cast::<f32>().read_unaligned()),
                _ => I::from_bf16(scales.as_ptr().cast::<u16>().add(column)),
            };
            for k in 0..PANEL / E::PER_WORD {
                let at = values.as_ptr().add(k * E::PER_WORD * PANEL + column);
                let mut word = weights::<I>(format, at, scale);
                if E::PER_WORD == 2 {
                    word = I::pair(word, weights::<I>(format, at.add(PANEL), scale));
                }
                I::store(plain.as_mut_ptr().add(k * PANEL + column).cast(), word);
            }
        }
    }
}

#[inline(always)]
unsafe fn weights<I: Simd>(format: Format, at: *const u8, scale: I::V) -> I::V {
    match format {
        Format::Fp8 => I::mul(I::mul(I::from_fp8(at.cast()), I::splat(FP8_SHIFT)), scale),
        _ => I::mul(I::from_i8(at.cast()), scale),
    }
}
