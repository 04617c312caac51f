//! One step, as the ops see it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use plimsoll_cpu_layout::{Need, STRIP};
use plimsoll_engine::step::{Span, Step, Table};

use crate::cache::Plane;
use crate::kernels::Kernels;
use crate::memory::{Region, Scratch};
use crate::packed::Packed;
use crate::states::{Course, States};
use crate::threads::{Runner, Threads};

/// What every step runs on.
pub struct Machine {
    pub(crate) kernels: Kernels,
    pub(crate) threads: Threads,
    /// The shared scratch, and each thread's equal part of the rest. That is at least what the ops
    /// planned, and more when there are fewer threads than the most.
    pub(crate) need: Need,
    /// The shared scratch, then each thread's lane.
    pub(crate) scratch: Region,
    /// The matrices that every step reads, in that order, so that each can prefetch the next.
    pub(crate) matrices: Vec<Packed>,
}

/// A row's sequence and its position there.
#[derive(Clone, Copy)]
pub struct Place {
    pub span: usize,
    pub position: usize,
}

/// Consecutive rows of one sequence whose positions lie in one strip.
#[derive(Clone, Copy)]
pub struct Block {
    pub row: usize,
    pub rows: usize,
    pub place: Place,
}

/// A step that has been validated against the backend's limits, and the rows still being computed.
pub struct Pass<'a> {
    pub(crate) machine: &'a Machine,
    pub(crate) kernels: &'a Kernels,
    pub(crate) step: &'a Step,
    pub(crate) rows: Range<usize>,
    /// One for each row of the step.
    pub(crate) places: &'a [Place],
    /// They cover `rows`.
    pub(crate) blocks: &'a [Block],
    /// For each span, whether a stamp has failed. Its pages are then neither read nor written.
    pub(crate) bad: &'a [AtomicBool],
}

/// A thread and its own scratch, which stays as the previous item left it.
pub struct Lane<'a> {
    pub runner: Runner,
    pub scratch: Scratch<'a>,
}

/// The rows that one item of a cheap row-by-row job takes.
const ROWS_AN_ITEM: usize = 4;

/// Cuts `rows` into blocks.
pub fn cut_blocks(places: &[Place], rows: Range<usize>, blocks: &mut Vec<Block>) {
    blocks.clear();
    for (row, &place) in rows.clone().zip(&places[rows]) {
        match blocks.last_mut() {
            Some(last) if last.place.span == place.span && place.position % STRIP != 0 => {
                last.rows += 1
            }
            _ => blocks.push(Block { row, rows: 1, place }),
        }
    }
}

impl Pass<'_> {
    /// Runs `job` for each of `items`, on all threads.
    #[inline]
    pub(crate) fn parallel(&self, items: usize, job: impl Fn(Lane, usize) + Sync) {
        let Machine { threads, need, scratch, .. } = self.machine;
        threads.run(items, &|runner, item| {
            // SAFETY: no two running items have the same thread, and lanes lie after the shared part.
            let scratch =
                unsafe { scratch.part(need.shared + runner.thread * need.lane, need.lane) };
            job(Lane { runner, scratch }, item);
        });
    }

    /// Runs `job` for each of `rows`, a few at a time.
    #[inline]
    pub(crate) fn each_row(&self, rows: Range<usize>, job: impl Fn(Scratch, usize) + Sync) {
        self.parallel(rows.len().div_ceil(ROWS_AN_ITEM), |mut lane, item| {
            for row in rows.clone().skip(item * ROWS_AN_ITEM).take(ROWS_AN_ITEM) {
                job(lane.scratch.borrow(), row);
            }
        });
    }

    /// The scratch that all threads share.
    ///
    /// # Safety
    /// An op calls it at most once, and drops what it takes before it returns.
    pub(crate) unsafe fn shared(&self) -> Scratch<'_> {
        // SAFETY: ops run one at a time.
        unsafe { self.machine.scratch.part(0, self.machine.need.shared) }
    }

    /// The span's pages of `plane`, unless one of its stamps has failed.
    #[inline]
    pub(crate) fn pages(&self, span: usize, plane: &Plane) -> Option<Table<'_>> {
        let table = || self.step.table(&self.step.spans[span], plane.group, plane.page());
        (!self.bad[span].load(Relaxed)).then(table)
    }

    /// Zeroes and unstamps the spans' rows to discard in `plane`, and stamps this step's, before they
    /// are written.
    pub(crate) fn claim(&self, plane: &Plane) {
        self.check(plane, |pages, span| {
            let Range { start, end } = span.positions();
            let discarded = start..start + span.discard as usize;
            // SAFETY: ops run one at a time, and this one has started no thread yet.
            (discarded.is_empty() || unsafe { plane.discard(pages, discarded) })
                && plane.claim(pages, start..end)
        });
    }

    /// Checks the stamps of every row that this step's rows read in `plane`, before any is read.
    pub(crate) fn verify(&self, plane: &Plane) {
        self.check(plane, |pages, span| {
            let Range { start, end } = span.positions();
            plane.holds(pages, plane.keep.first_row(start)..end)
        });
    }

    fn check(&self, plane: &Plane, passes: impl Fn(Table, &Span) -> bool) {
        for (index, span) in self.step.spans.iter().enumerate() {
            if self.pages(index, plane).is_some_and(|pages| !passes(pages, span)) {
                self.bad[index].store(true, Relaxed);
            }
        }
    }

    /// Stamps each span's state as having taken in its rows, before it does.
    pub(crate) fn claim_states(&self, states: &States) {
        for (span, bad) in
            self.step.spans.iter().zip(self.bad).filter(|(_, bad)| !bad.load(Relaxed))
        {
            bad.store(
                !states.claim(self.step.listed(span, states.group), span.positions()),
                Relaxed,
            );
        }
    }

    /// The span's way through `states`, unless one of its stamps has failed.
    pub(crate) fn course(&self, index: usize, states: &States) -> Option<Course> {
        let span = &self.step.spans[index];
        let pages = self.step.listed(span, states.group);
        let from = (span.position > 0).then(|| states.at(pages[0]).cast_const());
        (!self.bad[index].load(Relaxed))
            .then(|| Course { from, to: states.at(pages[pages.len() - 1]) })
    }

    /// Writes one head of `row` to `plane`, unless the row's span has failed.
    ///
    /// # Safety
    /// The rows have been claimed, the head exists, and nothing else uses that token meanwhile.
    #[inline]
    pub(crate) unsafe fn store(&self, plane: &Plane, row: usize, head: usize, words: &[u32]) {
        let Place { span, position } = self.places[row];
        if let Some(pages) = self.pages(span, plane) {
            // SAFETY: the step's pages exist; the rest is the caller's contract.
            unsafe {
                plane.strip.put(plane.strip_at(pages, head, position), position % STRIP, words)
            };
        }
    }
}
