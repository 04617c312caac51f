//! A block's shared memory, with a race detector.
//!
//! Warps run one after another, each as far as its next barrier, and a clock ticks at every such
//! turn and at every `__syncwarp`. Each granule carries one tag: the time of its last write, or of
//! its first read since the last barrier, with the lane that wrote. Comparing a tag with the times
//! at which the block, the barrier interval, the warp's turn and its last `__syncwarp` began tells
//! whether two accesses are ordered, so nothing needs clearing between barriers or blocks.

use super::span::{Span, Unit};
use crate::error::{Code, Outcome};
use crate::kernel::{Aligned, LANES, SharedLayout, Tile, Words, lanes_of};
use crate::ops::lanes::select;

/// A tag is a multiple of `TICK` plus a writer's lane, `READ` or `ATOMIC`.
const TICK: u32 = 64;
const READ: u32 = 32;
const ATOMIC: u32 = 33;
/// Between variables.
const UNMAPPED: u32 = u32::MAX - 1;
/// The destination of a `cp.async` that has not been waited for.
const IN_FLIGHT: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Clock {
    block: u32,
    interval: u32,
    turn: u32,
    now: u32,
}

#[inline(always)]
fn within(tag: u32, start: u32, end: u32) -> bool {
    tag.wrapping_sub(start) < end.wrapping_sub(start)
}

impl Clock {
    /// Written by this block, and untouched since the last barrier.
    #[inline(always)]
    fn is_settled(self, tag: u32) -> bool {
        within(tag, self.block, self.interval)
    }

    #[inline(always)]
    fn may_read(self, tag: u32, lane: u32) -> bool {
        self.is_settled(tag)
            | within(tag, self.turn, self.now)
            | (tag >= self.interval) & (tag % TICK == READ)
            | (tag == self.now + lane)
    }

    #[inline(always)]
    fn may_write(self, tag: u32, lane: u32) -> bool {
        (tag < self.interval)
            | within(tag, self.turn, self.now)
            | (tag == self.now + READ)
            | (tag == self.now + lane)
    }
}

/// Checks and updates the tags of a span counted in granules; false, with no update, on a conflict.
/// The last argument is the tag that a write leaves, in place of its lane's.
type Check = unsafe fn(&mut [u32], Clock, &Span, Option<u32>) -> bool;

/// For lanes that each touch 1, 2, 4, 8 and 16 granules.
macro_rules! checks {
    ($write:literal) => { checks!($write: 1 2 4 8 16) };
    ($write:literal: $($granules:literal)*) => {[$(
        vectorised!(fn<BITS>(tags: &mut [u32], clock: Clock, span: &Span, leave: Option<u32>) -> bool {
            check::<$granules, $write>(tags, clock, span, leave)
        })
    ),*]};
}

#[inline(always)]
fn check<const N: usize, const WRITE: bool>(
    tags: &mut [u32],
    clock: Clock,
    span: &Span,
    leave: Option<u32>,
) -> bool {
    let mut lanes = [0; LANES];
    for (index, lane) in lanes.iter_mut().enumerate() {
        *lane = index as u32;
    }
    let lanes = select(span.mask(), &lanes, &[span.mask().trailing_zeros(); LANES]);
    let region = &mut tags[span.min()..];
    let (mut found, Aligned(owners)) = (<[u32; N]>::ZEROS, &mut Aligned([[0; N]; LANES]));
    span.gather(region, &mut found);
    for (owner, lane) in owners.iter_mut().zip(lanes) {
        *owner = [lane; N];
    }
    let (mut conflicts, mut changes) = (0, 0);
    for (tag, &lane) in found.0.as_flattened_mut().iter_mut().zip(owners.as_flattened()) {
        let (allowed, new) = match WRITE {
            true => (clock.may_write(*tag, lane), leave.unwrap_or(clock.now + lane)),
            false => (
                clock.may_read(*tag, lane),
                if clock.is_settled(*tag) { clock.now + READ } else { *tag },
            ),
        };
        conflicts |= u32::from(!allowed);
        changes |= new ^ std::mem::replace(tag, new);
    }
    if conflicts == 0 && changes != 0 {
        span.scatter(region, &found.0);
    }
    conflicts == 0
}

pub struct Shared {
    data: Vec<u8>,
    tags: Vec<u32>,
    /// The granule is `1 << shift` bytes.
    shift: u32,
    clock: Clock,
    reads: [Check; 5],
    writes: [Check; 5],
}

impl Default for Shared {
    fn default() -> Self {
        let (reads, writes) = (checks!(false), checks!(true));
        Self {
            data: Vec::new(),
            tags: Vec::new(),
            shift: 0,
            clock: Clock::default(),
            reads,
            writes,
        }
    }
}

impl Shared {
    /// Lays the memory out for a launch.
    pub fn configure(&mut self, layout: &SharedLayout, dynamic_bytes: u32) {
        let dynamic = layout.dynamic_start..layout.dynamic_start + dynamic_bytes;
        self.shift = layout.granule.ilog2();
        self.data.resize(dynamic.end as usize, 0);
        self.tags.clear();
        for variable in layout.variables.iter().chain([&dynamic]) {
            self.tags.resize((variable.start >> self.shift) as usize, UNMAPPED);
            self.tags.resize(variable.end.div_ceil(layout.granule) as usize, 0);
        }
        self.clock = Clock::default();
    }

    pub fn begin_block(&mut self) {
        if self.clock.now > u32::MAX / 2 {
            self.forget(|tag| tag != UNMAPPED);
            self.clock.now = 0;
        }
        self.pass_barrier();
        self.clock.block = self.clock.now;
    }

    /// Drops the copies that a finished block never waited for.
    pub fn abandon_copies(&mut self) {
        self.forget(|tag| tag == IN_FLIGHT);
    }

    fn forget(&mut self, stale: impl Fn(u32) -> bool) {
        self.tags.iter_mut().for_each(|tag| *tag = if stale(*tag) { 0 } else { *tag });
    }

    pub fn pass_barrier(&mut self) {
        self.begin_turn();
        self.clock.interval = self.clock.now;
    }

    pub fn begin_turn(&mut self) {
        self.sync_warp();
        self.clock.turn = self.clock.now;
    }

    pub fn sync_warp(&mut self) {
        self.clock.now += TICK;
    }

    /// Checks bounds and alignment, then the tags; false on a conflict.
    #[inline(always)]
    fn track(
        &mut self,
        span: &Span,
        size: usize,
        write: bool,
        leave: Option<u32>,
    ) -> Outcome<bool> {
        if span.min() + span.extent(size) > self.data.len() {
            return self.beyond_the_end(span, size);
        }
        span.require_aligned(0, size)?;
        let checks = if write { &self.writes } else { &self.reads };
        let check = checks[size.ilog2().saturating_sub(self.shift) as usize];
        // SAFETY: `vectorised!` chose the function for this host.
        Ok(unsafe { check(&mut self.tags, self.clock, &span.coarsened(self.shift), leave) })
    }

    #[cold]
    fn beyond_the_end(&self, span: &Span, size: usize) -> Outcome<bool> {
        let (lane, distance) =
            span.lanes().max_by_key(|&(_, distance)| distance).unwrap_or_default();
        let (at, end) = (span.min() + distance, self.data.len());
        let message =
            format!("out-of-bounds access: {size} bytes at shared address {at}; the last is {end}");
        Err(Code::IllegalAddress.in_lane(lane, message))
    }

    #[inline(always)]
    pub fn load<T: Unit>(&mut self, span: &Span, values: &mut Tile<T>) -> Outcome {
        if !self.track(span, size_of::<T>(), false, None)? {
            self.blame(
                span,
                size_of::<T>(),
                |tag, lane, _| self.clock.may_read(tag, lane as u32),
                "read",
            )?;
        }
        span.gather(&self.data[span.min()..], values);
        Ok(())
    }

    #[inline(always)]
    pub fn store<T: Unit>(&mut self, span: &Span, values: &[T; LANES]) -> Outcome {
        if !self.track(span, size_of::<T>(), true, None)? {
            self.store_despite_conflict(span, values)?;
        }
        let region = &mut self.data[span.min()..];
        span.scatter(region, values);
        let mut stored = T::ZEROS;
        span.gather(region, &mut stored);
        if stored.0 != *values
            && let Some(lane) = lanes_of(span.mask()).find(|&lane| stored.0[lane] != values[lane])
        {
            let at = span.offsets()[lane];
            let message =
                format!("race: another lane writes a different value to shared address {at}");
            return Err(Code::LaunchFailed.in_lane(lane, message));
        }
        Ok(())
    }

    /// Threads that write the same value to one place do not race with each other.
    #[cold]
    fn store_despite_conflict<T: Unit>(&mut self, span: &Span, values: &[T; LANES]) -> Outcome {
        let (clock, size) = (self.clock, size_of::<T>());
        let repeats = |tag: u32, lane: usize, at: usize| {
            tag % TICK < READ && self.data[at..at + size] == *values[lane].bytes()
        };
        self.blame(
            span,
            size,
            |tag, lane, at| clock.may_write(tag, lane as u32) || repeats(tag, lane, at),
            "write",
        )?;
        for (lane, distance) in span.lanes() {
            self.tags_of(span.min() + distance, size).fill(clock.now + lane as u32);
        }
        Ok(())
    }

    /// The first half of `cp.async`: the bytes land now, but no one may touch them until `complete`.
    #[inline(always)]
    pub fn store_in_flight<T: Unit>(&mut self, span: &Span, values: &[T; LANES]) -> Outcome {
        if !self.track(span, size_of::<T>(), true, Some(IN_FLIGHT))? {
            self.blame(
                span,
                size_of::<T>(),
                |tag, lane, _| self.clock.may_write(tag, lane as u32),
                "write",
            )?;
        }
        span.scatter(&mut self.data[span.min()..], values);
        Ok(())
    }

    /// The lanes of `mask` have waited for their copies, which now count as their own writes.
    pub fn complete(&mut self, addresses: &Words, size: usize, mask: u32) {
        fn tag<const N: usize>(shared: &mut Shared, addresses: &Words, mask: u32) {
            let (shift, now) = (shared.shift, shared.clock.now);
            for lane in lanes_of(mask) {
                shared.tags[(addresses[lane] >> shift) as usize..][..N].fill(now + lane as u32);
            }
        }
        match size >> self.shift {
            1 => tag::<1>(self, addresses, mask),
            2 => tag::<2>(self, addresses, mask),
            4 => tag::<4>(self, addresses, mask),
            8 => tag::<8>(self, addresses, mask),
            _ => tag::<16>(self, addresses, mask),
        }
    }

    /// The bytes for one lane's atomic, which races with anything but other atomics.
    pub fn atomic(&mut self, span: &Span, size: usize) -> Outcome<&mut [u8]> {
        if span.min() + size > self.data.len() {
            self.beyond_the_end(span, size)?;
        }
        span.require_aligned(0, size)?;
        let clock = self.clock;
        let allowed = |tag, lane: usize, _| {
            tag >= clock.block && (clock.may_write(tag, lane as u32) || tag % TICK == ATOMIC)
        };
        self.blame(span, size, allowed, "atomic")?;
        for tag in self.tags_of(span.min(), size) {
            // Another warp's atomic must stay on record: this warp's later reads race with it.
            if !within(*tag, clock.interval, clock.turn) {
                *tag = clock.now + ATOMIC;
            }
        }
        Ok(&mut self.data[span.min()..][..size])
    }

    fn tags_of(&mut self, at: usize, size: usize) -> &mut [u32] {
        &mut self.tags[at >> self.shift..=(at + size - 1) >> self.shift]
    }

    /// Faults at the first granule that `allowed(tag, lane, address)` refuses.
    #[inline(never)]
    fn blame(
        &self,
        span: &Span,
        size: usize,
        allowed: impl Fn(u32, usize, usize) -> bool,
        access: &str,
    ) -> Outcome {
        for (lane, distance) in span.lanes() {
            let at = span.min() + distance;
            let tags = &self.tags[at >> self.shift..=(at + size - 1) >> self.shift];
            let Some(&tag) = tags.iter().find(|&&tag| !allowed(tag, lane, at)) else { continue };
            let earlier = if tag % TICK == READ { "read" } else { "wrote" };
            let (code, kind, reason) = match tag {
                UNMAPPED => {
                    (Code::IllegalAddress, "out-of-bounds access", "which is in no variable".into())
                }
                IN_FLIGHT => {
                    (Code::LaunchFailed, "missing wait", "where a cp.async is in flight".into())
                }
                _ if tag < self.clock.block => (
                    Code::IllegalAddress,
                    "uninitialised read",
                    "which this block never wrote".into(),
                ),
                _ if tag < self.clock.turn => (
                    Code::LaunchFailed,
                    "race",
                    format!("which another warp {earlier} with no __syncthreads since"),
                ),
                _ => (
                    Code::LaunchFailed,
                    "race",
                    "which another lane wrote with no __syncwarp since".to_string(),
                ),
            };
            return Err(
                code.in_lane(lane, format!("{kind}: {access} of shared address {at}, {reason}"))
            );
        }
        Ok(())
    }
}
