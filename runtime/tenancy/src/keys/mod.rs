//! The keys file: one `TENANT SECRET [name=value…]` a line.
//!
//! Any word of a wrong line may be a secret, so no error or warning quotes one.

mod changes;
mod doubt;
mod line;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use plimsoll_engine::{Tenant, TenantLimits};
use ring::digest::{SHA256, digest};
use secrecy::SecretString;
use subtle::ConstantTimeEq;

pub use changes::Changes;
use doubt::Suspects;
pub use doubt::Warning;
use line::{Line, lines};

/// The keys in force. Only their digests are kept.
#[derive(Default)]
pub struct Keys {
    by_digest: HashMap<Digest, Key>,
    warnings: Vec<Warning>,
}

/// Whom a secret identifies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    /// With the lowest of the ceilings that its keys give.
    pub tenant: Tenant,
    /// Its `id=`, or else eight hex digits derived from the secret.
    pub id: Arc<str>,
}

/// Why a keys file was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeysError {
    #[error("it is not UTF-8 text")]
    Encoding,
    #[error("it is empty")]
    Empty,
    #[error("line {0}: {1}")]
    Line(usize, String),
}

/// A secret's SHA-256, which is compared in constant time.
#[derive(Clone, Copy, Eq)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(secret: &[u8]) -> Self {
        Self(digest(&SHA256, secret).as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Keys {
    /// A file of comments alone is valid, and revokes every key. A blank one is taken for a
    /// write that failed.
    pub fn parse(file: &[u8]) -> Result<Self, KeysError> {
        let lines = lines(file)?;
        let mut limits = HashMap::<&str, TenantLimits>::new();
        let mut first_use = HashMap::new();
        for (number, line) in &lines {
            let lowest = limits.entry(line.tenant).or_default();
            *lowest = lowest.within(line.limits);
            if let Some(earlier) = first_use.insert(line.digest, number) {
                return Err(KeysError::Line(
                    *number,
                    format!("line {earlier} has the same secret"),
                ));
            }
        }
        let suspects = Suspects::among(&lines, |digest| first_use.contains_key(digest));
        let key = |(_, line): &(usize, Line)| {
            let name = suspects.fit_to_log(line.tenant);
            let derived = || hex::encode(&Digest::of(&line.digest.0).0[..4]).into();
            let id = line.id.map_or_else(derived, |id| suspects.fit_to_log(id));
            (line.digest, Key { tenant: Tenant { name, limits: limits[line.tenant] }, id })
        };
        let warnings = doubt::warnings(&lines, &suspects);
        Ok(Self { by_digest: lines.iter().map(key).collect(), warnings })
    }

    /// The key that has this secret.
    pub fn find(&self, secret: &Digest) -> Option<&Key> {
        self.by_digest.get(secret)
    }

    pub fn count(&self) -> usize {
        self.by_digest.len()
    }

    /// The lines that are in force as keys, but may not have been meant as they read.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }
}

/// For a client: each tenant's first secret that is not written as a digest, in the file's order.
pub fn secrets(file: &[u8]) -> Result<Vec<(Tenant, SecretString)>, KeysError> {
    let keys = Keys::parse(file)?;
    let mut found = Vec::<(Tenant, SecretString)>::new();
    for (_, line) in lines(file)? {
        let tenant = &keys.by_digest[&line.digest].tenant;
        if let Some(secret) = line.secret
            && found.iter().all(|(earlier, _)| earlier.name != tenant.name)
        {
            found.push((tenant.clone(), secret.into()));
        }
    }
    Ok(found)
}
