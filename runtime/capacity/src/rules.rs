//! The rules that a deployment must meet. The checker reports them; the proofs enforce them.

use crate::*;

/// What a deployment promises of one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Promise {
    /// The window: prompt plus reply.
    pub context: Tokens,
    /// The positions that the model was trained for.
    pub positions: Tokens,
    /// The least number of full windows that the pool must hold.
    pub headroom: u64,
    /// The most of the pool that one tenant may hold.
    pub share: Share,
    /// The rows that requests can use.
    pub pool: Tokens,
    /// The rows in a page.
    pub page: Tokens,
}

/// What one device must hold besides the pool, and what a page costs there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The device's usable memory.
    pub memory: Bytes,
    /// The weights, as laid out in memory.
    pub weights: Bytes,
    /// One page of this device's layers, stamps included.
    pub page_bytes: Bytes,
    /// Activations and every other buffer of a step.
    pub scratch: Bytes,
    /// Left for the driver, or for the rest of the host process.
    pub reserve: Bytes,
}

/// A broken rule, with the two sides of its comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// The context, the page or the headroom is zero.
    Zero,
    /// The pool does not hold `headroom` windows.
    PoolTooSmall { needed: Pages, pool: Pages },
    /// A tenant's share does not hold one window.
    ShareTooSmall { needed: Pages, share: Pages },
    /// The window is longer than the model was trained for.
    BeyondPositions { context: Tokens, positions: Tokens },
    /// A position does not fit its integer type.
    ContextTooLong { context: Tokens },
    /// A page number does not fit its integer type.
    TooManyPages { pages: Pages },
    /// Weights, pool, scratch and reserve exceed the device.
    OutOfMemory { needed: Bytes, memory: Bytes },
}

impl Promise {
    /// The pages that requests can use.
    pub const fn pool_pages(&self) -> Pages {
        pages_in(self.pool, self.page)
    }

    /// Every rule's verdict that does not depend on a device. A share that is too small only
    /// because the whole pool cannot hold one window is not reported twice.
    pub const fn violations(&self) -> [Option<Violation>; 5] {
        let mut found = [None; 5];
        if self.context.0 == 0 || self.page.0 == 0 || self.headroom == 0 {
            found[0] = Some(Violation::Zero);
            return found;
        }
        let pool = self.pool_pages();
        let window = pages_for(self.context, self.page);
        let needed = pages_for_windows(self.headroom, self.context, self.page);
        if needed.0 > pool.0 {
            found[0] = Some(Violation::PoolTooSmall { needed, pool });
        }
        let share = share_of(pool, self.share);
        if window.0 <= pool.0 && window.0 > share.0 {
            found[1] = Some(Violation::ShareTooSmall { needed: window, share });
        }
        let context = self.context;
        if context.0 > self.positions.0 {
            found[2] = Some(Violation::BeyondPositions { context, positions: self.positions });
        }
        if context.0 > MAX_CONTEXT.0 {
            found[3] = Some(Violation::ContextTooLong { context });
        }
        let pages = allocated_pages(pool, self.page);
        if pages.0 > MAX_PAGES.0 {
            found[4] = Some(Violation::TooManyPages { pages });
        }
        found
    }

    /// The first rule that this promise breaks on these devices. The proofs are this function.
    pub const fn first_violation(&self, devices: &[Budget]) -> Option<Violation> {
        let found = self.violations();
        let mut index = 0;
        while index < found.len() {
            if found[index].is_some() {
                return found[index];
            }
            index += 1;
        }
        let mut index = 0;
        while index < devices.len() {
            if let Some(violation) = devices[index].violation(self) {
                return Some(violation);
            }
            index += 1;
        }
        None
    }
}

impl Budget {
    /// Everything but the pool.
    pub const fn fixed(&self) -> Bytes {
        Bytes(self.weights.0.saturating_add(self.scratch.0).saturating_add(self.reserve.0))
    }

    /// The pool's memory on this device.
    pub const fn pool(&self, promise: &Promise) -> Bytes {
        pool_bytes(promise.pool_pages(), promise.page, self.page_bytes)
    }

    /// Weights, pool, scratch and reserve.
    pub const fn total(&self, promise: &Promise) -> Bytes {
        Bytes(self.fixed().0.saturating_add(self.pool(promise).0))
    }

    /// The largest pool that this device has room for.
    pub const fn largest_pool(&self, page: Tokens) -> Pages {
        largest_pool(Bytes(self.memory.0.saturating_sub(self.fixed().0)), page, self.page_bytes)
    }

    /// The memory rule's verdict. Byte offsets are signed 64-bit integers, which bounds any device.
    pub const fn violation(&self, promise: &Promise) -> Option<Violation> {
        self.holding(self.pool(promise))
    }

    /// The same, for pools of this size.
    pub(crate) const fn holding(&self, pools: Bytes) -> Option<Violation> {
        let needed = Bytes(self.fixed().0.saturating_add(pools.0));
        if needed.0 > self.memory.0 || needed.0 > i64::MAX as u64 {
            return Some(Violation::OutOfMemory { needed, memory: self.memory });
        }
        None
    }
}
