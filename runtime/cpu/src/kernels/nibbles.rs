//! Panels of 4-bit weights, which are decoded in registers.
//!
//! A panel is `[groups][32 outputs]` scales, and then `[inputs / 8][32 outputs]` words. A word's
//! lower half has the even ones of its eight inputs, and its upper half the odd. No weight is
//! rounded: in f32 its scale multiplies it exactly, and in bf16 pairs the scale multiplies the sum
//! of each block of 32 inputs.

use std::ops::Range;

use plimsoll_cpu_layout::{Format, LINE, Nibbles, PANEL};

use super::matmul::Product;
use super::panels::{Panels, Stream};
use super::tile::{Right, Sides, row_tiles, unrolled, with_rows};
use crate::isa::{LANES, Simd};

/// The inputs in a word, and the words in a block.
const EIGHT: usize = 8;
const WORDS: usize = PANEL / EIGHT;
/// The most rows in a tile of pairs, which has two sets of sums.
const PAIRED_ROWS: usize = 5;

/// How far up its word an input lies.
const fn shift(input: usize) -> u32 {
    (input / 2 * 4 + input % 2 * 16) as u32
}

/// Eight inputs' codes, packed.
pub fn word(codes: &[u8; EIGHT]) -> [u8; 4] {
    (0..EIGHT).fold(0, |word, input| word | u32::from(codes[input]) << shift(input)).to_ne_bytes()
}

/// Where things are in consecutive panels.
#[derive(Clone, Copy)]
struct Places {
    start: *const u8,
    panel: usize,
    header: usize,
    /// The blocks that share a scale, and that scale's size.
    blocks: u32,
    scale: usize,
    zeros: bool,
    is_float: bool,
}

impl Places {
    #[inline(always)]
    fn new(start: *const u8, inputs: usize, format: Format) -> Places {
        let Format::Nibbles(Nibbles { is_float, scales }) = format else {
            unreachable!("these panels are not of nibbles")
        };
        Places {
            start,
            panel: format.panel(inputs, 0),
            header: format.header(inputs),
            blocks: (scales.columns / PANEL as u64) as u32,
            scale: scales.element.bytes() as usize,
            zeros: scales.zeros,
            is_float,
        }
    }

    /// A vector's scales in a block, and its zero points, each in its lane's lowest nibble.
    #[inline(always)]
    unsafe fn scales<I: Simd>(&self, vector: usize, block: usize) -> [I::V; 2] {
        let index = (block as u32 / self.blocks) as usize * PANEL + vector % 2 * LANES;
        let at = self.start.add(vector / 2 * self.panel + index * self.scale);
        let held = match self.scale {
            1 => I::from_exponents(at),
            2 => I::from_bf16(at.cast()),
            _ => I::load(at.cast()),
        };
        match self.zeros {
            true => [I::masked(held, !15), held],
            false => [held, I::splat(f32::from_bits(if self.is_float { 0 } else { 8 }))],
        }
    }

    /// A vector's words of the inputs from `EIGHT * index`.
    #[inline(always)]
    unsafe fn words<I: Simd>(&self, vector: usize, index: usize) -> I::V {
        let line = 2 * index + vector % 2;
        I::load(self.start.add(vector / 2 * self.panel + self.header + line * LINE).cast())
    }
}

/// The weights in f32.
#[derive(Clone, Copy)]
pub struct Wide<const FLOAT: bool> {
    places: Places,
    stream: Stream,
}

impl<I: Simd, const FLOAT: bool> Panels<I> for Wide<FLOAT> {
    #[inline(always)]
    fn new(start: *const u8, inputs: usize, format: Format, stream: Stream) -> Self {
        Wide { places: Places::new(start, inputs, format), stream }
    }
}

impl<I: Simd, const FLOAT: bool> Right<I> for Wide<FLOAT> {
    const IS_WIDE: bool = true;

    #[inline(always)]
    unsafe fn each<const C: usize>(
        &mut self,
        first: usize,
        depth: Range<usize>,
        mut step: impl FnMut(usize, [I::V; C]),
    ) {
        let nothing = [I::splat(0.0); C];
        for block in depth.start / PANEL..depth.end / PANEL {
            let (mut scales, mut offsets) = (nothing, nothing);
            for c in 0..C {
                let [scale, zero] = self.places.scales::<I>(first + c, block);
                let zero = I::sub(I::splat(0.0), I::from_nibbles(zero, false));
                (scales[c], offsets[c]) = (scale, I::mul(zero, scale));
            }
            for index in block * WORDS..(block + 1) * WORDS {
                unrolled!(for input in [0, 1, 2, 3, 4, 5, 6, 7] {
                    let mut vectors = nothing;
                    for (c, vector) in vectors.iter_mut().enumerate() {
                        let words =
                            I::shifted(self.places.words::<I>(first + c, index), shift(input));
                        let codes = I::from_nibbles(words, FLOAT);
                        *vector = match FLOAT {
                            true => I::mul(codes, scales[c]),
                            false => I::mul_add(codes, scales[c], offsets[c]),
                        };
                        if input.is_multiple_of(2) {
                            self.stream.advance();
                        }
                    }
                    step(index * EIGHT + input - depth.start, vectors);
                });
            }
        }
    }

    #[inline(always)]
    fn prefetch(&mut self) {
        self.stream.advance();
    }
}

/// As bf16, each code less its zero point, modulo 32: for integers, and for e2m1.
const TABLES: [[u16; 32]; 2] = {
    let (mut tables, mut index) = ([[0; 32]; 2], 0);
    while index < 32 {
        let integer = if index < 16 { index as f32 } else { index as f32 - 32.0 };
        let float = crate::isa::E2M1[index % 16];
        tables[0][index] = (integer.to_bits() >> 16) as u16;
        tables[1][index] = (float.to_bits() >> 16) as u16;
        index += 1;
    }
    tables
};

/// `R` rows times the panel whose first vector is `first`.
#[inline(always)]
unsafe fn tile<I: Simd, const R: usize>(
    sides: Sides,
    places: &Places,
    [blocks, first]: [usize; 2],
    stream: &mut Stream,
) {
    let table = I::load(TABLES[usize::from(places.is_float)].as_ptr().cast());
    let mut totals = [[I::splat(0.0); 2]; R];
    for block in 0..blocks {
        let groups = [places.scales::<I>(first, block), places.scales::<I>(first + 1, block)];
        let mut sums = [[I::splat(0.0); 2]; R];
        for index in block * WORDS..(block + 1) * WORDS {
            unrolled!(for pair in [0, 1, 2, 3] {
                let mut weights = [I::splat(0.0); 2];
                for (c, vector) in weights.iter_mut().enumerate() {
                    let words = I::shifted(places.words::<I>(first + c, index), shift(2 * pair));
                    *vector = I::look_up_pairs(table, words, groups[c][1]);
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let left = sides.left.add(row * sides.left_stride + index * EIGHT / 2 + pair);
                    for (sum, &weights) in sums.iter_mut().zip(&weights) {
                        *sum = I::dot_pairs(*sum, I::splat(*left.cast()), weights);
                    }
                }
                if pair.is_multiple_of(2) {
                    stream.advance();
                }
            });
        }
        for (totals, sums) in totals.iter_mut().zip(&sums) {
            for c in 0..2 {
                totals[c] = I::mul_add(sums[c], groups[c][0], totals[c]);
            }
        }
        stream.advance();
        stream.advance();
    }
    sides.store::<I, R, 2>(first, totals);
}

/// The product on an instruction set that multiplies bf16 pairs.
///
/// # Safety
/// As [`super::matmul::multiply`], but the panels are of nibbles and the rows bf16.
#[inline(always)]
pub unsafe fn in_pairs<I: Simd>(job: &Product) {
    I::compiled(
        #[inline(always)]
        || {
            let (places, blocks) =
                (Places::new(job.right, job.inputs, job.format), job.inputs / PANEL);
            let tiles = row_tiles(job.rows, PAIRED_ROWS);
            let calls = tiles.len() * job.panels * blocks * (2 * WORDS + 2);
            let mut stream = Stream::new(job.ahead, calls);
            for panel in 0..job.panels {
                for rows in tiles.clone() {
                    let sides = job.sides.skip(rows.start);
                    with_rows!(R = rows.len(), PAIRED_ROWS => tile::<I, R>(sides, &places, [blocks, 2 * panel], &mut stream));
                }
            }
        },
    );
}
