//! The names under which full pages are cached.

use std::sync::Arc;

/// A keyed hash of a tenant, a salt and every token up to the end of a page.
pub(crate) type Key = [u8; 32];

/// The keys of one sequence's full pages. Each is the hash of its page's tokens, keyed by the one
/// before; the first link is keyed by a secret that never leaves the process.
#[derive(Clone)]
pub(crate) struct Prefix {
    last: Key,
    /// A prompt's choices share one list until they start.
    keys: Arc<Vec<Key>>,
}

impl Prefix {
    /// Lengths and a tag keep the fields apart, so that no two (tenant, salt) pairs hash alike.
    pub fn new(secret: &Key, tenant: &str, salt: Option<&str>) -> Prefix {
        let mut hasher = blake3::Hasher::new_keyed(secret);
        hasher.update(&(tenant.len() as u64).to_le_bytes()).update(tenant.as_bytes());
        hasher.update(&[salt.is_some() as u8]).update(salt.unwrap_or_default().as_bytes());
        Prefix { last: hasher.finalize().into(), keys: Arc::default() }
    }

    pub fn push(&mut self, page: impl Iterator<Item = u32>) {
        let mut hasher = blake3::Hasher::new_keyed(&self.last);
        for token in page {
            hasher.update(&token.to_le_bytes());
        }
        self.last = hasher.finalize().into();
        Arc::make_mut(&mut self.keys).push(self.last);
    }

    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    pub fn reserve(&mut self, pages: usize) {
        let keys = Arc::make_mut(&mut self.keys);
        keys.reserve_exact(pages.saturating_sub(keys.len()));
    }
}
