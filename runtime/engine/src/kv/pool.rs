//! The pages that nobody holds, and the only source of [`Owned`] ones.

use crate::step::PageRef;

/// The right to write a page. It cannot be copied, and giving the page back consumes it, so a page
/// cannot have two owners or be freed twice.
#[derive(Debug)]
pub(crate) struct Owned(PageRef);

impl Owned {
    pub fn page(&self) -> PageRef {
        self.0
    }
}

/// Pages are reused most recent first, so that a CPU pool touches as little memory as it can.
pub(crate) struct Pool {
    size: u32,
    /// Pages from this one on have never been used.
    untouched: u32,
    clean: Vec<PageRef>,
    /// Freed and given their next generation, but not yet scrubbed.
    dirty: Vec<PageRef>,
    /// To be scrubbed before any other work reaches the device.
    due: Vec<PageRef>,
}

impl Pool {
    pub fn new(size: u32) -> Pool {
        let list = || Vec::with_capacity(super::cache::PRESIZED_PAGES.min(size as usize));
        Pool { size, untouched: 0, clean: list(), dirty: list(), due: list() }
    }

    pub fn take(&mut self) -> Option<Owned> {
        if self.clean.is_empty() {
            self.clean_up_to(1);
        }
        if let Some(page) = self.clean.pop() {
            return Some(Owned(page));
        }
        (self.untouched < self.size).then(|| {
            self.untouched += 1;
            Owned(PageRef { id: self.untouched - 1, generation: 0 })
        })
    }

    /// All work on the page must have ended.
    pub fn give(&mut self, Owned(page): Owned) {
        self.dirty.push(PageRef { generation: page.generation.wrapping_add(1), ..page });
    }

    /// Calls `scrub` on the pages that were handed out dirty, and on up to `more` others.
    pub fn scrub<E>(
        &mut self,
        more: usize,
        scrub: impl FnOnce(&[PageRef]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.clean_up_to(more);
        if self.due.is_empty() {
            return Ok(());
        }
        // A page that was taken, freed and taken again is listed once, with its latest generation.
        self.due.sort_unstable_by(|a, b| {
            let newer = b.generation.wrapping_sub(a.generation).cast_signed();
            a.id.cmp(&b.id).then(newer.cmp(&0))
        });
        self.due.dedup_by_key(|page| page.id);
        let result = scrub(&self.due);
        self.due.clear();
        result
    }

    fn clean_up_to(&mut self, count: usize) {
        let from = self.dirty.len().saturating_sub(count);
        self.due.extend_from_slice(&self.dirty[from..]);
        self.clean.extend(self.dirty.drain(from..));
    }

    pub fn needs_scrub(&self) -> bool {
        !self.dirty.is_empty() || !self.due.is_empty()
    }

    /// The pages that are not handed out.
    pub fn spare(&self) -> usize {
        (self.size - self.untouched) as usize + self.clean.len() + self.dirty.len()
    }
}
