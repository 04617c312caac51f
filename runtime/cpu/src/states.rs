//! One store of states of one layer, for every page. A page is a state, and its stamp counts the rows
//! that the state has taken in.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use plimsoll_cpu_layout::STAMP;
use plimsoll_engine::backend::Fill;
use plimsoll_engine::faults::check_stamps;
use plimsoll_engine::step::PageRef;

use crate::cache::stamp;
use crate::memory::Region;

pub struct States {
    pub group: usize,
    pool: Arc<Region>,
    /// Its part of each page, in f32s.
    place: Range<usize>,
    stamps: Box<[AtomicU64]>,
}

/// Where a span's state is, unless the span starts its sequence; and where it is to be left.
#[derive(Clone, Copy)]
pub struct Course {
    pub from: Option<*const f32>,
    pub to: *mut f32,
}

impl States {
    pub fn new(group: usize, pool: Arc<Region>, pages: usize, place: Range<usize>) -> States {
        States { group, pool, place, stamps: (0..pages).map(|_| AtomicU64::new(0)).collect() }
    }

    /// The f32s of one state.
    pub fn width(&self) -> usize {
        self.place.len()
    }

    /// Its part of the pool.
    pub fn bytes(&self) -> usize {
        self.stamps.len() * (4 * self.width() + STAMP)
    }

    /// It is inside the pool if the page exists.
    pub fn at(&self, page: PageRef) -> *mut f32 {
        let start = self.pool.bytes() / self.stamps.len() * page.id as usize;
        self.pool.start().wrapping_add(start).cast::<f32>().wrapping_add(self.place.start)
    }

    /// Whether the page has this generation, and has taken in exactly `rows` rows.
    #[must_use]
    pub fn holds(&self, page: PageRef, rows: usize) -> bool {
        !check_stamps() || self.stamps[page.id as usize].load(Relaxed) == stamp(page, rows)
    }

    pub fn record(&self, page: PageRef, rows: usize) {
        self.stamps[page.id as usize].store(stamp(page, rows), Relaxed);
    }

    /// Stamps the last of a span's `pages` as having taken in `positions`, if the first holds the state
    /// before them and any second is empty. Otherwise it changes nothing, and neither may be used.
    #[must_use]
    pub fn claim(&self, pages: &[PageRef], positions: Range<usize>) -> bool {
        let follows =
            pages.iter().zip([positions.start, 0]).all(|(&page, rows)| self.holds(page, rows));
        if follows {
            self.record(pages[pages.len() - 1], positions.end);
        }
        follows
    }

    /// # Safety
    /// Nothing else uses the page meanwhile.
    pub unsafe fn scrub(&self, page: PageRef, fill: Fill) {
        self.record(page, 0);
        let byte = match fill {
            Fill::Zero => 0,
            Fill::NaN => 0xFF,
            Fill::Keep => return,
        };
        // SAFETY: the page exists, since its stamp does, and the caller has it to itself.
        unsafe { self.at(page).write_bytes(byte, self.width()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_goes_on_only_from_its_own_last_row_and_into_an_empty_page() {
        let states = States::new(1, Arc::new(Region::new("states", 3 * 256).unwrap()), 3, 32..64);
        let [first, second, third] = [0, 1, 2].map(|id| PageRef { id, generation: 0 });
        assert!(states.claim(&[first], 0..17) && states.claim(&[third], 0..1));
        let stale = PageRef { generation: 1, ..first };
        for (pages, start) in
            [(&[first][..], 16), (&[first], 18), (&[stale], 17), (&[first, third], 17)]
        {
            assert!(!states.claim(pages, start..20), "{pages:?} from {start}");
        }
        assert!(states.claim(&[first, second], 17..20));
        assert!(states.holds(first, 17) && states.holds(second, 20) && !states.holds(second, 19));
    }
}
