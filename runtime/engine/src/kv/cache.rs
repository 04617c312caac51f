//! Sealed pages: full, immutable, and shared within one tenant.

use std::collections::HashMap;
use std::time::Duration;

use super::pool::Owned;
use super::prefix::Key;
use crate::gate::TenantId;
use crate::step::PageRef;

/// The index is sized for this many pages at start-up, and grows past it.
pub(super) const PRESIZED_PAGES: usize = 1 << 16;

/// One reference to a sealed page. Like [`Owned`] it cannot be copied, and releasing consumes it.
#[derive(Debug)]
pub(crate) struct Sealed(PageRef);

impl Sealed {
    pub fn page(&self) -> PageRef {
        self.0
    }
}

struct Entry {
    /// The cache owns a sealed page, so nothing else can write it.
    page: Owned,
    tenant: TenantId,
    /// `None` once it may no longer be found.
    key: Option<Key>,
    users: u32,
    /// With no users: when the last one left, and its neighbours in its tenant's idle list.
    idle_since: Duration,
    older: Option<u32>,
    newer: Option<u32>,
}

/// A tenant's unused pages, linked through their entries.
#[derive(Clone, Copy, Default)]
struct IdleList {
    oldest: Option<u32>,
    newest: Option<u32>,
    len: usize,
}

pub(crate) struct Cache {
    /// By page id.
    entries: Vec<Option<Entry>>,
    index: HashMap<(TenantId, Key), u32>,
    /// By tenant.
    lists: Vec<IdleList>,
    idle: usize,
}

impl Cache {
    pub fn new(pages: usize) -> Cache {
        let pages = pages.min(PRESIZED_PAGES);
        // At most half full, a hash table reclaims removed entries without allocating.
        let index = HashMap::with_capacity(2 * pages);
        Cache { entries: Vec::with_capacity(pages), index, lists: Vec::new(), idle: 0 }
    }

    pub fn set_tenants(&mut self, count: usize) {
        self.lists.resize(count, IdleList::default());
    }

    /// Gives the page back if the same rows are cached already.
    pub fn seal(&mut self, page: Owned, tenant: TenantId, key: Key) -> Result<Sealed, Owned> {
        if self.index.contains_key(&(tenant, key)) {
            return Err(page);
        }
        let sealed = Sealed(page.page());
        let id = sealed.0.id as usize;
        if self.entries.len() <= id {
            self.entries.resize_with(id + 1, || None);
        }
        self.index.insert((tenant, key), sealed.0.id);
        let (key, idle_since) = (Some(key), Duration::ZERO);
        self.entries[id] =
            Some(Entry { page, tenant, key, users: 1, idle_since, older: None, newer: None });
        Ok(sealed)
    }

    /// Whether the page is unused, if it is cached.
    pub fn is_idle(&self, tenant: TenantId, key: Key) -> Option<bool> {
        let id = *self.index.get(&(tenant, key))?;
        Some(self.entries[id as usize].as_ref()?.users == 0)
    }

    pub fn share(&mut self, tenant: TenantId, key: Key) -> Option<Sealed> {
        let id = *self.index.get(&(tenant, key))?;
        if self.entry(id).users == 0 {
            self.unlink(id);
        }
        let entry = self.entry(id);
        entry.users += 1;
        Some(Sealed(entry.page.page()))
    }

    /// Stops a page from being found. It is freed when its last user leaves.
    pub fn forget(&mut self, sealed: &Sealed) {
        let entry = self.entry(sealed.0.id);
        if let (tenant, Some(key)) = (entry.tenant, entry.key.take()) {
            self.index.remove(&(tenant, key));
        }
    }

    /// Returns the page if it has left the cache.
    pub fn release(&mut self, Sealed(page): Sealed, now: Duration) -> Option<Owned> {
        let entry = self.entry(page.id);
        entry.users -= 1;
        if entry.users > 0 {
            return None;
        }
        if entry.key.is_none() {
            return self.entries[page.id as usize].take().map(|entry| entry.page);
        }
        let tenant = entry.tenant;
        let list = &mut self.lists[tenant];
        let older = list.newest.replace(page.id);
        list.oldest.get_or_insert(page.id);
        list.len += 1;
        self.idle += 1;
        let entry = self.entry(page.id);
        (entry.idle_since, entry.older, entry.newer) = (now, older, None);
        if let Some(older) = older {
            self.entry(older).newer = Some(page.id);
        }
        None
    }

    /// Removes the tenant's least recently used page.
    pub fn evict(&mut self, tenant: TenantId) -> Option<Owned> {
        let id = self.lists[tenant].oldest?;
        self.unlink(id);
        let entry = self.entries[id as usize].take()?;
        if let Some(key) = entry.key {
            self.index.remove(&(tenant, key));
        }
        Some(entry.page)
    }

    /// When the tenant's least recently used page was last used.
    pub fn oldest(&self, tenant: TenantId) -> Option<Duration> {
        Some(self.entries[self.lists[tenant].oldest? as usize].as_ref()?.idle_since)
    }

    pub fn idle(&self) -> usize {
        self.idle
    }

    pub fn idle_of(&self, tenant: TenantId) -> usize {
        self.lists[tenant].len
    }

    /// The pages, and the references to them, counted one by one.
    pub fn count(&self) -> (usize, usize) {
        let entries = self.entries.iter().flatten();
        entries.fold((0, 0), |(pages, users), entry| (pages + 1, users + entry.users as usize))
    }

    fn entry(&mut self, id: u32) -> &mut Entry {
        self.entries[id as usize].as_mut().expect("a sealed page stays cached while it is named")
    }

    fn unlink(&mut self, id: u32) {
        let &mut Entry { tenant, older, newer, .. } = self.entry(id);
        match older {
            Some(older) => self.entry(older).newer = newer,
            None => self.lists[tenant].oldest = newer,
        }
        match newer {
            Some(newer) => self.entry(newer).older = older,
            None => self.lists[tenant].newest = older,
        }
        self.lists[tenant].len -= 1;
        self.idle -= 1;
    }
}
