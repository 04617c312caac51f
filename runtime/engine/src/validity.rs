//! What makes a step valid. Kernels trust a step's indices, so every backend asks this first.

use std::ops::Range;

use plimsoll_capacity::{Group, Keep};

use crate::backend::{BackendInfo, Fault};
use crate::step::{MAX_TOP, PageRef, Pick, Span, Step};

fn require(holds: bool, otherwise: &str) -> Result<(), Fault> {
    let fault = || Fault(format!("the engine built an invalid step: {otherwise}"));
    holds.then_some(()).ok_or_else(fault)
}

fn part<'a, T>(list: &'a [T], range: &Range<u32>) -> Option<&'a [T]> {
    list.get(range.start as usize..range.end as usize)
}

impl BackendInfo {
    /// Whether a group's pool has these pages.
    pub fn has_pages(&self, group: usize, pages: &[PageRef]) -> bool {
        let has = |group: &Group| pages.iter().all(|page| u64::from(page.id) < group.allocated().0);
        self.capacity.groups().get(group).is_some_and(has)
    }
}

impl Step {
    /// Fails unless the step is within the backend's limits, and its every index in range.
    pub fn check(&self, info: &BackendInfo) -> Result<(), Fault> {
        let (limits, vocab) = (info.limits, info.vocab);
        let mask_words = vocab.div_ceil(32) as usize;
        let most_pages: u64 = info.capacity.groups().iter().map(|group| group.most.0).sum();
        let fits = (1..=limits.rows).contains(&self.tokens.len())
            && self.spans.len().max(self.samples.len()) <= limits.sequences
            && self.pages.len() as u64 <= limits.sequences as u64 * most_pages
            && self.adjustments.len() <= limits.adjustments
            && self.masks.len() <= limits.sequences * mask_words;
        require(fits, "it is empty or beyond the limits")?;
        let adjusted = self.adjustments.iter().map(|adjustment| adjustment.token);
        let given = self.samples.iter().filter_map(|sample| match sample.pick {
            Pick::Given(token) => Some(token),
            Pick::Greedy | Pick::Draw(_) => None,
        });
        let mut tokens = self.tokens.iter().copied().chain(adjusted).chain(given);
        require(tokens.all(|token| token < vocab), "a token is outside the vocabulary")?;

        let mut next = 0;
        for span in &self.spans {
            require(span.rows.start == next && span.rows.end > next, "the spans are out of order")?;
            next = span.rows.end;
            self.check_span(span, info)?;
        }
        require(next as usize == self.tokens.len(), "the spans do not cover the rows")?;

        let ascending = self.samples.is_sorted_by(|one, next| one.row < next.row);
        require(ascending, "the samples are out of order, or two have one row")?;
        for sample in &self.samples {
            let has_row = |span: &Span| span.rows.contains(&sample.row);
            let valid = self.spans.get(sample.span as usize).is_some_and(has_row)
                && part(&self.adjustments, &sample.adjustments).is_some()
                && sample.mask.is_none_or(|mask| (mask as usize) < self.masks.len() / mask_words)
                && sample.logprobs.is_none_or(|count| usize::from(count) <= MAX_TOP);
            require(valid, "a sample refers to something that the step lacks")?;
        }
        Ok(())
    }

    fn check_span(&self, span: &Span, info: &BackendInfo) -> Result<(), Fault> {
        let (Range { start, end }, page) = (span.positions(), info.capacity.page().0 as usize);
        require(end as u64 <= info.capacity.context().0, "a span is beyond the window")?;
        require((span.slot as usize) < info.limits.slots, "a slot does not exist")?;
        let may_carry = span.rows.len() == 1 && info.in_flight > 1;
        require(!span.carried || may_carry, "a span cannot take its token from a slot")?;
        let room = start.next_multiple_of(page) - start;
        require(
            span.discard as usize <= room,
            "the rows to discard are not in the first row's page",
        )?;
        for (index, group) in info.capacity.groups().iter().enumerate() {
            let needed = end.div_ceil(page) - group.keep.first_row(start) / page;
            let is_exact = |pages: &&[PageRef]| match group.keep {
                Keep::All | Keep::Last(_) => pages.len() == needed && needed as u64 <= group.most.0,
                Keep::Latest => pages.len() == 1 || pages.len() == 2 && start > 0,
            };
            let pages = part(&self.pages, &span.pages[index]).filter(is_exact);
            require(pages.is_some(), "a span lacks pages, or lists others")?;
            require(
                info.has_pages(index, pages.unwrap_or_default()),
                "a page is outside the pool",
            )?;
        }
        Ok(())
    }
}
