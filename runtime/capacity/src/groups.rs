//! Groups: the stores that keep the same rows of a sequence. Each has its own pool and page table.
//!
//! The first group keeps every row, and its pool is the [`Promise`]'s. It is there even if no layer
//! stores anything in it, so that `kv_pool` and a tenant's share of it always count tokens.

use core::ops::Range;

use crate::*;

/// The most groups in a model.
pub const MAX_GROUPS: usize = 4;

/// What a store keeps of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Keep {
    /// A row for every token.
    All,
    /// A row for each of the last so many tokens, the newest included.
    Last(u64),
    /// One state, which each token replaces. A page is one state.
    Latest,
}

impl Keep {
    /// The earliest row that the token at `position` reads.
    pub const fn first_row(self, position: usize) -> usize {
        match self {
            Keep::All => 0,
            Keep::Last(rows) => (position + 1).saturating_sub(rows as usize),
            Keep::Latest => position.saturating_sub(1),
        }
    }

    /// The rows of a page, where the pool's pages are of `page` tokens.
    pub const fn page_rows(self, page: usize) -> usize {
        match self {
            Keep::All | Keep::Last(_) => page,
            Keep::Latest => 1,
        }
    }

    /// The rows that a transfer moves, where stamps count `rows`.
    pub const fn moved(self, rows: usize) -> usize {
        match self {
            Keep::All | Keep::Last(_) => rows,
            Keep::Latest => (rows > 0) as usize,
        }
    }

    /// Those of `rows`, which start a page, that another worker needs to go on from their end.
    pub fn handed(self, rows: Range<usize>, page: usize) -> Range<usize> {
        let size = self.page_rows(page);
        rows.start.max(self.first_row(rows.end) / size * size)..rows.end
    }

    /// The most pages that a sequence of `length` holds while `ahead` of its rows are being computed.
    pub const fn most_pages(self, length: Tokens, ahead: Tokens, page: Tokens) -> Pages {
        let all = pages_for(length, page).0;
        Pages(match self {
            Keep::All => all,
            // The rows may start at the last place of a page.
            Keep::Last(rows) => {
                let after_first = rows.saturating_add(ahead.0).saturating_sub(2);
                min(all, pages_for(Tokens(after_first), page).0.saturating_add(1))
            }
            // The state that is being written, and one to go back to or to share.
            Keep::Latest => 2,
        })
    }
}

/// One group's pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub keep: Keep,
    /// The most pages that one sequence holds.
    pub most: Pages,
    /// The pages that requests can use.
    pub pool: Pages,
    /// The canary's, which come on top.
    pub canary: Pages,
    /// One page of the group's layers on each device, stamps included.
    pub page_bytes: [Bytes; MAX_DEVICES],
}

/// The steps of one prompt that a sequence has pages for, so that one can be queued behind another.
const STEPS_AHEAD: u64 = 2;

impl Group {
    /// The group for steps of `chunk` rows and `batch` sequences. Unless it keeps every row, its
    /// pool is what a full batch holds: no more than `kv_pool`, and no less than the rules need.
    pub const fn new(
        keep: Keep,
        promise: &Promise,
        chunk: Tokens,
        batch: u64,
        each_device: &[Bytes],
    ) -> Group {
        let Promise { context, page, headroom, share, .. } = *promise;
        let most = Group::most(keep, context, chunk, page);
        let pool = match keep {
            Keep::All => promise.pool_pages().0,
            Keep::Last(_) | Keep::Latest => {
                let decoding = keep.most_pages(context, Tokens(1), page).0;
                let busy = decoding.saturating_mul(batch).saturating_add(most.0 - decoding);
                let shared = most.0.saturating_mul(Share::WHOLE.0).div_ceil(max(share.0, 1));
                let least = max(most.0.saturating_mul(headroom), shared);
                max(min(busy, promise.pool_pages().0), least)
            }
        };
        let mut page_bytes = [Bytes(0); MAX_DEVICES];
        page_bytes.split_at_mut(each_device.len()).0.copy_from_slice(each_device);
        let canary = keep.most_pages(CANARY_TOKENS, CANARY_TOKENS, page);
        Group { keep, most, pool: Pages(pool), canary, page_bytes }
    }

    /// The most pages that one sequence holds, in steps of `chunk` rows.
    pub const fn most(keep: Keep, context: Tokens, chunk: Tokens, page: Tokens) -> Pages {
        keep.most_pages(context, Tokens(chunk.0.saturating_mul(STEPS_AHEAD)), page)
    }

    /// The pages that the engine hands out, numbered from zero.
    pub const fn managed(&self) -> Pages {
        Pages(self.pool.0.saturating_add(self.canary.0))
    }

    /// The pages that a backend allocates.
    pub const fn allocated(&self) -> Pages {
        Pages(self.managed().0.saturating_add(PADDING_PAGES.0))
    }

    /// The pool's memory on a device.
    pub const fn bytes(&self, device: usize) -> Bytes {
        Bytes(self.allocated().0.saturating_mul(self.page_bytes[device].0))
    }

    /// The memory of all these pools on a device.
    pub const fn all_bytes(mut groups: &[Group], device: usize) -> Bytes {
        let mut sum = 0u64;
        while let [group, rest @ ..] = groups {
            (sum, groups) = (sum.saturating_add(group.bytes(device).0), rest);
        }
        Bytes(sum)
    }

    /// The memory rule's verdict on a device that holds all these pools.
    pub const fn overflow(groups: &[Group], device: usize, budget: &Budget) -> Option<Violation> {
        budget.holding(Group::all_bytes(groups, device))
    }

    /// The first rule that this pool breaks. They are the promise's own, for what a sequence holds.
    pub const fn violation(&self, promise: &Promise) -> Option<Violation> {
        let least = self.keep.most_pages(promise.context, Tokens(1), promise.page);
        let needed = Pages(max(self.most.0.saturating_mul(promise.headroom), least.0));
        let share = share_of(self.pool, promise.share);
        if self.most.0 < least.0 || needed.0 > self.pool.0 {
            Some(Violation::PoolTooSmall { needed, pool: self.pool })
        } else if self.most.0 > share.0 {
            Some(Violation::ShareTooSmall { needed: self.most, share })
        } else if self.allocated().0 > MAX_PAGES.0 {
            Some(Violation::TooManyPages { pages: self.allocated() })
        } else {
            None
        }
    }
}

const fn min(a: u64, b: u64) -> u64 {
    if a < b { a } else { b }
}

const fn max(a: u64, b: u64) -> u64 {
    if a > b { a } else { b }
}
