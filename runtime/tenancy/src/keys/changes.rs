//! How one reading of the keys file differs from the last.

use serde::Serialize;

use super::{Key, Keys};

/// The keys that one record names. The counts cover the rest.
const LISTED: usize = 256;

#[derive(Debug, Serialize)]
pub struct Changes {
    pub in_force: usize,
    pub revoked: usize,
    /// The secret is the same, and its id, its expiry or one of its limits is not.
    pub changed: usize,
    pub granted: usize,
    /// In the order of those counts, and then by name.
    pub keys: Vec<Change>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    change: Kind,
    tenant: String,
    key_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Revoked,
    Changed,
    Granted,
}

impl Keys {
    /// A secret that has gone to another tenant is revoked from one and granted to the other.
    pub fn changes_since(&self, old: &Keys) -> Changes {
        let mut keys = Vec::new();
        let mut note = |change, key: &Key| {
            keys.push(Change {
                change,
                tenant: key.tenant.name.to_string(),
                key_id: key.id.to_string(),
            })
        };
        for (secret, key) in &old.by_digest {
            match self.find(secret).filter(|new| new.tenant.name == key.tenant.name) {
                None => note(Kind::Revoked, key),
                Some(new) if new != key => note(Kind::Changed, new),
                Some(_) => {}
            }
        }
        for (secret, key) in &self.by_digest {
            if old.find(secret).is_none_or(|old| old.tenant.name != key.tenant.name) {
                note(Kind::Granted, key);
            }
        }
        let [revoked, changed, granted] = [Kind::Revoked, Kind::Changed, Kind::Granted]
            .map(|kind| keys.iter().filter(|key| key.change == kind).count());
        keys.sort_unstable();
        keys.truncate(LISTED);
        Changes { in_force: self.count(), revoked, changed, granted, keys }
    }
}
