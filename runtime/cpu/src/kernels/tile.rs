//! The register tile behind every product: matmuls, attention's scores and its weighted sums.
//!
//! Each output is one chain of dot products over the depth, in ascending order, whichever tile it
//! falls in. That is why a row's result cannot depend on the rows beside it.

use std::ops::Range;

use super::Element;
use crate::isa::{LANES, Simd};

/// The right side of a product: for each word of depth, a row of vectors.
pub trait Right<I: Simd> {
    /// Calls `step(k, vectors)` for each `k` in ascending order, with vectors `first..first + C`.
    ///
    /// # Safety
    /// [`Simd`]'s contract; those vectors exist. `first` is a multiple of `C`.
    unsafe fn each<const C: usize>(&mut self, first: usize, step: impl FnMut(usize, [I::V; C]));
}

/// A product's left side and its result. Strides count 32-bit values.
#[derive(Clone, Copy)]
pub struct Sides {
    /// `[rows][depth]` words.
    pub left: *const u32,
    pub left_stride: usize,
    /// `[rows][16 * vectors]`.
    pub out: *mut f32,
    pub out_stride: usize,
    /// Add each finished sum to `out` instead of replacing it.
    pub accumulate: bool,
}

impl Sides {
    /// The same product from `row` on.
    #[inline(always)]
    pub fn skip(self, row: usize) -> Sides {
        let left = self.left.wrapping_add(row * self.left_stride);
        Sides { left, out: self.out.wrapping_add(row * self.out_stride), ..self }
    }
}

/// `rows` rows cut into the fewest tiles of at most `MOST` that `I` can hold, as equal as can be.
#[inline(always)]
pub fn row_tiles<I: Simd, const MOST: usize>(
    rows: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = rows.div_ceil(I::TILE_WIDTHS.len().min(MOST));
    let (size, larger) = (rows / count.max(1), rows % count.max(1));
    let start = move |tile: usize| tile * size + tile.min(larger);
    (0..count).map(move |tile| start(tile)..start(tile + 1))
}

/// One tile of `rows` rows, from [`row_tiles`], times `vectors` vectors of `right`.
///
/// # Safety
/// [`Simd`]'s contract; `sides` and `right` are valid for those sizes.
#[inline(always)]
pub unsafe fn product<I: Simd, E: Element, const MOST: usize>(
    sides: Sides,
    rows: usize,
    right: &mut impl Right<I>,
    vectors: usize,
) {
    let most = const { if I::TILE_WIDTHS.len() < MOST { I::TILE_WIDTHS.len() } else { MOST } };
    match rows {
        1 => across::<I, E, 1>(sides, right, vectors),
        2 => across::<I, E, 2>(sides, right, vectors),
        3 if most >= 3 => across::<I, E, 3>(sides, right, vectors),
        4 if most >= 4 => across::<I, E, 4>(sides, right, vectors),
        5 if most >= 5 => across::<I, E, 5>(sides, right, vectors),
        6 if most >= 6 => across::<I, E, 6>(sides, right, vectors),
        _ => unreachable!("a tile has more rows than there are registers for"),
    }
}

#[inline(always)]
unsafe fn across<I: Simd, E: Element, const R: usize>(
    sides: Sides,
    right: &mut impl Right<I>,
    vectors: usize,
) {
    let widest = I::TILE_WIDTHS[R - 1];
    let mut first = 0;
    while first < vectors {
        first += match vectors - first {
            4.. if widest >= 4 => tile::<I, E, R, 4>(sides, right, first),
            2.. if widest >= 2 => tile::<I, E, R, 2>(sides, right, first),
            _ => tile::<I, E, R, 1>(sides, right, first),
        };
    }
}

/// Returns `C`.
#[inline(always)]
unsafe fn tile<I: Simd, E: Element, const R: usize, const C: usize>(
    sides: Sides,
    right: &mut impl Right<I>,
    first: usize,
) -> usize {
    let mut sums = [[I::splat(0.0); C]; R];
    right.each::<C>(
        first,
        #[inline(always)]
        |k, vectors| {
            for (row, sums) in sums.iter_mut().enumerate() {
                let word = I::splat(*sides.left.add(row * sides.left_stride + k).cast());
                for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                    *sum = E::dot::<I>(*sum, word, vector);
                }
            }
        },
    );
    for (row, sums) in sums.iter().enumerate() {
        for (column, &sum) in sums.iter().enumerate() {
            let to = sides.out.add(row * sides.out_stride + (first + column) * LANES);
            I::store(to, if sides.accumulate { I::add(I::load(to), sum) } else { sum });
        }
    }
    C
}
