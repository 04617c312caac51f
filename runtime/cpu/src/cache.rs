//! The KV pool. Each layer has one or two planes, and each plane a stamp for every page.
//!
//! The rows are `[extents][planes][heads][pages of the extent][strips]`. Within an extent one head's
//! keys stream from consecutive memory; and a pool that is little used touches few huge pages.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use plimsoll_capacity::Capacity;
use plimsoll_capacity::cpu::{STAMP, STRIP};
use plimsoll_engine::backend::Fill;
use plimsoll_engine::faults::check_stamps;
use plimsoll_engine::step::PageRef;

use crate::memory::Region;
use crate::threads::Threads;
use crate::{Error, Precision};

/// How sixteen tokens of one head lie in a strip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `[words][tokens]`: the right side of the product with queries.
    Keys,
    /// `[tokens / 2][columns][2]` at bf16: the right side of the product with weights.
    Values,
    /// `[tokens][words]`.
    Rows,
}

/// The shape of a strip: its form, and the words in one token's row.
#[derive(Clone, Copy)]
pub struct Strip {
    form: Form,
    pub words: usize,
}

impl Strip {
    #[inline]
    pub fn new(form: Form, dim: usize, precision: Precision) -> Strip {
        // At f32 a word is one value, so values are plain rows.
        let form =
            if (form, precision) == (Form::Values, Precision::F32) { Form::Rows } else { form };
        Strip { form, words: precision.words(dim) }
    }

    /// Writes one token, and no bit of any other.
    ///
    /// # Safety
    /// `strip` has this shape, `token < 16`, and nothing else uses that token meanwhile.
    #[inline]
    pub unsafe fn put(self, strip: *mut u32, token: usize, row: &[u32]) {
        let row = &row[..self.words];
        // SAFETY: every offset is inside the strip, and belongs to `token`.
        unsafe {
            match self.form {
                Form::Keys => {
                    (0..).zip(row).for_each(|(k, &word)| *strip.add(k * STRIP + token) = word)
                }
                Form::Rows => strip.add(token * self.words).copy_from(row.as_ptr(), self.words),
                Form::Values => {
                    let first = strip.add(token / 2 * 2 * self.words).cast::<u16>().add(token % 2);
                    for column in 0..2 * self.words {
                        *first.add(2 * column) = *row.as_ptr().cast::<u16>().add(column);
                    }
                }
            }
        }
    }

    /// Reads one token, and no bit of any other.
    ///
    /// # Safety
    /// `strip` has this shape, `token < 16`, and nothing writes that token meanwhile.
    #[inline]
    pub unsafe fn get(self, strip: *const u32, token: usize, row: &mut [u32]) {
        let row = &mut row[..self.words];
        // SAFETY: as in `put`.
        unsafe {
            match self.form {
                Form::Keys => {
                    (0..).zip(row).for_each(|(k, word)| *word = *strip.add(k * STRIP + token))
                }
                Form::Rows => row.as_mut_ptr().copy_from(strip.add(token * self.words), self.words),
                Form::Values => {
                    let first = strip.add(token / 2 * 2 * self.words).cast::<u16>().add(token % 2);
                    for column in 0..2 * self.words {
                        *row.as_mut_ptr().cast::<u16>().add(column) = *first.add(2 * column);
                    }
                }
            }
        }
    }

    /// Copies the first `tokens` tokens into `tile` and zeros the others, without loading them.
    ///
    /// # Safety
    /// As [`Strip::get`], for each of those tokens.
    #[inline]
    pub unsafe fn copy_written(self, strip: *const u32, tokens: usize, tile: &mut [u32]) {
        let tile = &mut tile[..STRIP * self.words];
        tile.fill(0);
        let to = tile.as_mut_ptr();
        // SAFETY: every offset is inside both strips, and belongs to one of those tokens.
        unsafe {
            match self.form {
                Form::Keys => {
                    for k in 0..self.words {
                        to.add(k * STRIP).copy_from_nonoverlapping(strip.add(k * STRIP), tokens);
                    }
                }
                Form::Rows => to.copy_from_nonoverlapping(strip, tokens * self.words),
                Form::Values => {
                    let paired = tokens / 2 * 2 * self.words;
                    to.copy_from_nonoverlapping(strip, paired);
                    for word in paired..paired + tokens % 2 * 2 * self.words {
                        *to.add(word).cast::<u16>() = *strip.add(word).cast::<u16>();
                    }
                }
            }
        }
    }
}

/// The tokens in an extent. The pool's last extent may be shorter.
const EXTENT: usize = 1_024;
/// The unused extents that an idle pool makes resident, so that a prompt need not wait for that.
const EXTENTS_AHEAD: usize = 5;
const HUGE_PAGE: usize = 2 << 20;

/// The rows of every plane. Planes are added until they fill a token's width.
pub struct Pool {
    rows: Arc<Region>,
    pages: usize,
    page: usize,
    /// The words of one token in all planes, and in those added so far.
    width: usize,
    used: usize,
    /// The extents up to the last that has been used, and the huge pages made resident.
    extents: usize,
    resident: usize,
}

impl Pool {
    pub fn new(capacity: &Capacity, token_bytes: usize) -> Result<Pool, Error> {
        let (pages, page) = (capacity.allocated().0 as usize, capacity.page().0 as usize);
        if !page.is_power_of_two() || !(STRIP..=EXTENT).contains(&page) {
            return Err(Error::Plan("the page size"));
        }
        let rows = Arc::new(Region::huge("the KV pool", pages * page * token_bytes)?);
        Ok(Pool { rows, pages, page, width: token_bytes / 4, used: 0, extents: 0, resident: 0 })
    }

    pub fn plane(&mut self, strip: Strip, heads: usize) -> Result<Plane, Error> {
        let offset = self.used;
        self.used += heads * strip.words;
        if self.used > self.width {
            return Err(Error::Plan("the size of a token's cache"));
        }
        Ok(Plane {
            strip,
            heads,
            page_shift: self.page.ilog2(),
            rows: Arc::clone(&self.rows),
            width: self.width,
            offset,
            stamps: (0..self.pages).map(|_| AtomicU64::new(0)).collect(),
        })
    }

    /// Makes the pool resident up to the extents of `pages`; the engine uses low pages first. Left
    /// to the ops, all threads would fault on the same huge page at once, and each would clear one.
    pub fn touch(&mut self, pages: &[PageRef], threads: &Threads) {
        let extents = pages.iter().map(|page| page.id as usize * self.page / EXTENT + 1);
        self.extents = extents.fold(self.extents, usize::max);
        let missing = self.huge_pages(self.extents).saturating_sub(self.resident);
        threads.run(missing, &|_, index| self.fault(self.resident + index));
        self.resident += missing;
    }

    /// Makes one more huge page resident, unless enough are. Returns whether it did.
    pub fn touch_ahead(&mut self) -> bool {
        let is_wanted = self.resident < self.huge_pages(self.extents + EXTENTS_AHEAD);
        if is_wanted {
            self.fault(self.resident);
            self.resident += 1;
        }
        is_wanted
    }

    fn huge_pages(&self, extents: usize) -> usize {
        (extents * EXTENT * self.width * 4).min(self.rows.bytes()).div_ceil(HUGE_PAGE)
    }

    fn fault(&self, huge_page: usize) {
        let byte = self.rows.start().wrapping_add(huge_page * HUGE_PAGE);
        // SAFETY: the byte is inside the pool, and no step is running. Adding zero is a write to
        // the kernel, and changes nothing.
        unsafe { AtomicU8::from_ptr(byte) }.fetch_add(black_box(0), Relaxed);
    }

    pub fn is_full(&self) -> bool {
        self.used == self.width
    }
}

/// One kind of cached row of one layer, for every page.
pub struct Plane {
    pub strip: Strip,
    pub heads: usize,
    /// The base-2 logarithm of the tokens in a page.
    page_shift: u32,
    rows: Arc<Region>,
    /// The words of one token in all planes, and in those before this one.
    width: usize,
    offset: usize,
    /// The generation in the upper half, and the rows written in the lower.
    stamps: Box<[AtomicU64]>,
}

fn stamp(page: PageRef, rows: usize) -> u64 {
    u64::from(page.generation) << 32 | rows as u64
}

impl Plane {
    /// Its part of the pool.
    pub fn bytes(&self) -> usize {
        self.stamps.len() * ((self.row_bytes() << self.page_shift) + STAMP)
    }

    /// The bytes of one token.
    pub fn row_bytes(&self) -> usize {
        self.heads * self.strip.words * 4
    }

    /// The strip that holds `position` of the sequence whose table is `pages`. It is inside the
    /// plane if the head and the page exist.
    #[inline]
    pub fn strip_at(&self, pages: &[PageRef], head: usize, position: usize) -> *mut u32 {
        let page = pages[position >> self.page_shift].id as usize;
        let token = (page << self.page_shift) + (position & ((1 << self.page_shift) - STRIP));
        let extent = token / EXTENT * EXTENT;
        let length = ((self.stamps.len() << self.page_shift) - extent).min(EXTENT);
        let head = extent * self.width + (self.offset + head * self.strip.words) * length;
        self.rows.start().cast::<u32>().wrapping_add(head + token % EXTENT * self.strip.words)
    }

    /// Each page that holds some of `positions`, with the rows that it has before and after them.
    fn spanned<'a>(
        &'a self,
        pages: &'a [PageRef],
        positions: Range<usize>,
    ) -> impl Iterator<Item = (PageRef, Range<usize>)> + 'a {
        let size = 1 << self.page_shift;
        (positions.start >> self.page_shift..(positions.end + size - 1) >> self.page_shift).map(
            move |index| {
                let rows = |position: usize| position.saturating_sub(index * size).min(size);
                (pages[index], rows(positions.start)..rows(positions.end))
            },
        )
    }

    /// Stamps `positions` as written, if they follow the rows that are there and the generations
    /// match. Otherwise it changes nothing, and they must not be written.
    #[must_use]
    pub fn claim(&self, pages: &[PageRef], positions: Range<usize>) -> bool {
        let follows = |(page, rows): (PageRef, Range<usize>)| {
            self.stamps[page.id as usize].load(Relaxed) == stamp(page, rows.start)
        };
        if check_stamps() && !self.spanned(pages, positions.clone()).all(follows) {
            return false;
        }
        for (page, rows) in self.spanned(pages, positions) {
            self.stamps[page.id as usize].store(stamp(page, rows.end), Relaxed);
        }
        true
    }

    /// Whether the first `length` rows were written under these generations.
    #[must_use]
    pub fn holds(&self, pages: &[PageRef], length: usize) -> bool {
        let covered = |(page, rows): (PageRef, Range<usize>)| {
            let enough = stamp(page, rows.end)..=stamp(page, 1 << self.page_shift);
            enough.contains(&self.stamps[page.id as usize].load(Relaxed))
        };
        !check_stamps() || self.spanned(pages, 0..length).all(covered)
    }

    /// # Safety
    /// Nothing else uses the page meanwhile.
    pub unsafe fn scrub(&self, page: PageRef, fill: Fill) {
        self.stamps[page.id as usize].store(stamp(page, 0), Relaxed);
        let byte = match fill {
            Fill::Zero => 0,
            Fill::NaN => 0xFF,
            Fill::Keep => return,
        };
        for head in 0..self.heads {
            let words = self.strip.words << self.page_shift;
            // SAFETY: the page exists, since its stamp does, and the caller has it to itself.
            unsafe { self.strip_at(&[page], head, 0).write_bytes(byte, words) };
        }
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_capacity::{self as proof, Device, Fits, Window};

    use super::*;

    const CAPACITY: Capacity =
        Fits::<Window<64, 64, 1, 10_000>, proof::Pool<1_088, 32>, Device<1_000, 0, 1, 0, 0>>::PROOF;
    const PAGES: [PageRef; 2] =
        [PageRef { id: 3, generation: 0 }, PageRef { id: 1, generation: 0 }];

    fn plane() -> Plane {
        Pool::new(&CAPACITY, 128)
            .unwrap()
            .plane(Strip::new(Form::Keys, 32, Precision::Bf16), 2)
            .unwrap()
    }

    #[test]
    fn the_strips_of_all_planes_tile_the_pool_exactly() {
        let mut pool = Pool::new(&CAPACITY, 2 * (3 * 32 + 96)).unwrap();
        let mut strips = Vec::new();
        for (heads, dim) in [(3, 32), (1, 96)] {
            let plane = pool.plane(Strip::new(Form::Keys, dim, Precision::Bf16), heads).unwrap();
            let pages: Vec<_> =
                (0..pool.pages as u32).map(|id| PageRef { id, generation: 0 }).collect();
            for position in (0..pages.len() * 32).step_by(STRIP) {
                strips.extend(
                    (0..heads).map(|head| {
                        (plane.strip_at(&pages, head, position).addr(), STRIP * dim * 2)
                    }),
                );
            }
        }
        strips.sort_unstable();
        let end = strips.iter().fold(pool.rows.start().addr(), |next, &(start, bytes)| {
            assert_eq!(start, next);
            start + bytes
        });
        assert!(pool.is_full() && end == pool.rows.start().addr() + pool.rows.bytes());
    }

    #[test]
    fn an_idle_pool_stays_a_few_extents_ahead_of_its_use_and_no_more() {
        const LARGE: Capacity = Fits::<
            Window<16, 16, 1, 10_000>,
            proof::Pool<7_120, 16>,
            Device<999, 0, 1, 0, 0>,
        >::PROOF;
        // Seven extents, of one huge page each.
        let mut pool = Pool::new(&LARGE, HUGE_PAGE / EXTENT).unwrap();
        let mut idle_after = |id| {
            pool.touch(&[PageRef { id, generation: 0 }], &Threads::new(Some(2)).unwrap());
            (0..).take_while(|_| pool.touch_ahead()).count()
        };
        assert_eq!([63, 0, 64, 446].map(&mut idle_after), [EXTENTS_AHEAD, 0, 1, 0]);
    }

    #[test]
    fn only_written_rows_can_be_read() {
        let plane = plane();
        assert!(!plane.holds(&PAGES, 1));
        assert!(plane.claim(&PAGES, 0..17) && plane.claim(&PAGES, 17..33));
        assert!(plane.holds(&PAGES, 15) && plane.holds(&PAGES, 33) && !plane.holds(&PAGES, 34));
    }

    #[test]
    fn a_write_can_neither_leave_a_gap_nor_repeat_a_row() {
        let plane = plane();
        assert!(plane.claim(&PAGES, 0..15));
        assert!(!plane.claim(&PAGES, 16..40) && !plane.claim(&PAGES, 14..15));
        assert!(plane.claim(&PAGES, 15..40), "a refused write left its mark");
    }

    #[test]
    fn a_stale_generation_can_neither_read_nor_write() {
        let (plane, renewed) = (plane(), PageRef { id: 3, generation: 1 });
        // SAFETY: nothing else uses the plane.
        unsafe { plane.scrub(renewed, Fill::Zero) };
        assert!(!plane.claim(&PAGES, 0..1) && plane.claim(&[renewed], 0..16));
        assert!(!plane.holds(&PAGES, 16) && plane.holds(&[renewed], 16));
    }

    #[test]
    fn a_partial_strip_is_copied_with_zeros_for_what_was_not_written() {
        for precision in [Precision::Bf16, Precision::F32] {
            for (form, tokens) in [Form::Keys, Form::Values, Form::Rows]
                .into_iter()
                .flat_map(|form| [1, 2, 15].map(|n| (form, n)))
            {
                let shape = Strip::new(form, 96, precision);
                let row = |token: usize| -> Vec<u32> {
                    (0..shape.words).map(|k| (token * 1_000 + k + 1) as u32 * 0x1_0003).collect()
                };
                let mut strip = vec![u32::MAX; STRIP * shape.words];
                let (mut tile, mut got) = (strip.clone(), row(0));
                // SAFETY: both buffers are strips of this shape.
                unsafe {
                    (0..tokens).for_each(|token| shape.put(strip.as_mut_ptr(), token, &row(token)));
                    shape.copy_written(strip.as_ptr(), tokens, &mut tile);
                    for token in 0..STRIP {
                        shape.get(tile.as_ptr(), token, &mut got);
                        assert_eq!(
                            got,
                            if token < tokens { row(token) } else { vec![0; shape.words] }
                        );
                    }
                }
            }
        }
    }
}
