//! Who holds each KV page: the pool, one sequence, or the prefix cache.

mod cache;
mod pool;
mod prefix;

use std::collections::VecDeque;
use std::time::Duration;

use plimsoll_capacity::Capacity;

use crate::gate::{CANARY, TenantId};
use crate::step::PageRef;
use cache::{Cache, Sealed};
use pool::{Owned, Pool};
pub(crate) use prefix::{Key, Prefix};

enum Claim {
    Owned(Owned),
    Sealed(Sealed),
}

/// A sequence's pages, from position zero.
#[derive(Default)]
pub(crate) struct PageTable {
    /// Full pages that came from the cache or were offered to it.
    full: Vec<Claim>,
    /// The pages after them.
    open: VecDeque<Owned>,
}

impl PageTable {
    pub fn len(&self) -> usize {
        self.full.len() + self.open.len()
    }

    /// The leading pages that need no [`Kv::seal`].
    pub fn sealed(&self) -> usize {
        self.full.len()
    }

    pub fn pages(&self) -> impl Iterator<Item = PageRef> {
        let full = self.full.iter().map(|claim| match claim {
            Claim::Owned(owned) => owned.page(),
            Claim::Sealed(sealed) => sealed.page(),
        });
        full.chain(self.open.iter().map(Owned::page))
    }

    pub fn reserve(&mut self, pages: usize) {
        self.full.reserve_exact(pages);
        self.open.reserve_exact(pages);
    }
}

/// What stands between a sequence and the pages that it wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// Its tenant's share.
    Share,
    Pool,
}

pub(crate) struct Kv {
    pub pool: Pool,
    cache: Cache,
    /// The most pages that tenants may hold together. The canary's come on top.
    limit: usize,
    managed: usize,
    /// The pages that each tenant holds, cached ones included, and their sum without the canary's.
    held: Vec<usize>,
    lent: usize,
    lifetime: Duration,
    next_expiry: Option<Duration>,
}

impl Kv {
    pub fn new(capacity: &Capacity, lifetime: Option<Duration>) -> Kv {
        let managed = capacity.managed().0 as usize;
        Kv {
            pool: Pool::new(managed as u32),
            cache: Cache::new(if lifetime.is_some() { managed } else { 0 }),
            limit: capacity.pool().0 as usize,
            managed,
            held: Vec::new(),
            lent: 0,
            lifetime: lifetime.unwrap_or_default(),
            next_expiry: None,
        }
    }

    pub fn set_tenants(&mut self, count: usize) {
        self.held.resize(count, 0);
        self.cache.set_tenants(count);
    }

    /// The pages that cannot be evicted.
    pub fn used(&self) -> usize {
        self.lent - self.cache.idle()
    }

    /// The pages that tenants could still use.
    pub fn spare(&self) -> usize {
        self.limit - self.used()
    }

    pub fn used_by(&self, tenant: TenantId) -> usize {
        self.held[tenant] - self.cache.idle_of(tenant)
    }

    pub fn cached(&self) -> usize {
        self.cache.idle()
    }

    /// Why a tenant that may hold `share` pages cannot use `more` than it does.
    pub fn shortage(&self, tenant: TenantId, share: usize, more: usize) -> Option<Shortage> {
        if tenant == CANARY {
            None
        } else if self.used_by(tenant) + more > share && share < self.limit {
            Some(Shortage::Share)
        } else {
            (more > self.spare()).then_some(Shortage::Pool)
        }
    }

    /// How many of the leading cached pages are in use already, and so would cost nothing.
    pub fn in_use(&self, tenant: TenantId, keys: &[Key]) -> usize {
        let found = keys.iter().map_while(|key| self.cache.is_idle(tenant, *key));
        found.filter(|idle| !idle).count()
    }

    /// Puts the leading cached pages in an empty table.
    pub fn attach(&mut self, table: &mut PageTable, tenant: TenantId, keys: &[Key]) {
        let found = keys.iter().map_while(|key| self.cache.share(tenant, *key));
        table.full.extend(found.map(Claim::Sealed));
    }

    /// Extends a table to `pages`, evicting as needed. There must be no [`Kv::shortage`].
    pub fn grow(&mut self, table: &mut PageTable, tenant: TenantId, share: usize, pages: usize) {
        while table.len() < pages {
            if tenant != CANARY {
                while self.held[tenant] >= share && self.evict(tenant) {}
                if self.lent == self.limit {
                    // The largest cache pays, so that a flood cannot empty its neighbours'.
                    let largest = (0..self.held.len()).max_by_key(|&t| self.cache.idle_of(t));
                    self.evict(largest.unwrap_or(tenant));
                }
                self.lent += 1;
            }
            self.held[tenant] += 1;
            table.open.push_back(self.pool.take().expect("there was no shortage"));
        }
    }

    /// Offers the table's next page to the cache. Every row of it must have been written.
    pub fn seal(&mut self, table: &mut PageTable, tenant: TenantId, key: Key) {
        if let Some(page) = table.open.pop_front() {
            let claim = self.cache.seal(page, tenant, key).map_or_else(Claim::Owned, Claim::Sealed);
            table.full.push(claim);
        }
    }

    /// Keeps a table's pages from being shared again.
    pub fn distrust(&mut self, table: &PageTable) {
        for claim in &table.full {
            if let Claim::Sealed(sealed) = claim {
                self.cache.forget(sealed);
            }
        }
    }

    /// Empties a table on which all work has ended. The last page goes first, so that a prefix
    /// outlives what follows it.
    pub fn release(&mut self, table: &mut PageTable, tenant: TenantId, now: Duration) {
        while let Some(page) = table.open.pop_back() {
            self.free(page, tenant);
        }
        while let Some(claim) = table.full.pop() {
            let page = match claim {
                Claim::Owned(page) => Some(page),
                Claim::Sealed(sealed) => self.cache.release(sealed, now),
            };
            match page {
                Some(page) => self.free(page, tenant),
                None => _ = self.next_expiry.get_or_insert(now.saturating_add(self.lifetime)),
            }
        }
    }

    /// Frees the cached pages that have been unused for their lifetime.
    pub fn expire(&mut self, now: Duration) {
        if self.next_expiry.is_none_or(|expiry| now < expiry) {
            return;
        }
        self.next_expiry = None;
        for tenant in 0..self.held.len() {
            while let Some(since) = self.cache.oldest(tenant) {
                let expiry = since.saturating_add(self.lifetime);
                if now < expiry {
                    self.next_expiry = Some(self.next_expiry.map_or(expiry, |e| e.min(expiry)));
                    break;
                }
                self.evict(tenant);
            }
        }
    }

    pub fn next_expiry(&self) -> Option<Duration> {
        self.next_expiry
    }

    /// Counts every page, given every table that exists, and says what does not add up.
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a PageTable>) -> Result<(), String> {
        let (mut owned, mut references) = (0, 0);
        for table in tables {
            let sealed = table.full.iter().filter(|c| matches!(c, Claim::Sealed(_))).count();
            owned += table.len() - sealed;
            references += sealed;
        }
        let ((sealed, users), spare) = (self.cache.count(), self.pool.spare());
        let charged: usize = self.held.iter().sum();
        if owned + sealed + spare == self.managed
            && references == users
            && charged == owned + sealed
            && charged == self.lent + self.held[CANARY]
            && self.lent <= self.limit
        {
            return Ok(());
        }
        Err(format!(
            "the page audit failed: of {} pages, {spare} are free, {owned} owned, {sealed} sealed \
             and {charged} charged to tenants; {references} of {users} references were found",
            self.managed
        ))
    }

    /// Frees the tenant's least recently used cached page, if it has one.
    pub fn evict(&mut self, tenant: TenantId) -> bool {
        self.cache.evict(tenant).map(|page| self.free(page, tenant)).is_some()
    }

    fn free(&mut self, page: Owned, tenant: TenantId) {
        self.held[tenant] -= 1;
        self.lent -= usize::from(tenant != CANARY);
        self.pool.give(page);
    }
}
