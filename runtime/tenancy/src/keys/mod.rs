//! The keys file: one `TENANT SECRET [name=value…]` a line.
//!
//! Any word of a wrong line may be a secret, so no error or warning quotes one.

mod changes;
mod doubt;
mod line;
mod terms;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use jiff::Timestamp;
use plimsoll_engine::{Tenant, TenantLimits};
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};
use secrecy::SecretString;
use subtle::ConstantTimeEq;

pub use changes::Changes;
use doubt::Suspects;
pub use doubt::Warning;
use line::{Line, lines, parse_line};
pub use terms::Terms;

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
    /// The tenant's, and likewise the lowest.
    pub terms: Terms,
    pub expires: Option<Timestamp>,
}

impl Key {
    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|at| at <= Timestamp::now())
    }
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
        let lines = lines(file, Err)?;
        let mut limits = HashMap::<&str, (TenantLimits, Terms)>::new();
        for (_, line) in &lines {
            let lowest = limits.entry(line.tenant).or_default();
            *lowest = (lowest.0.within(line.limits), lowest.1.within(line.terms));
        }
        let digests: HashSet<_> = lines.iter().map(|(_, line)| line.digest).collect();
        let suspects = Suspects::among(&lines, |digest| digests.contains(digest));
        let key = |(_, line): &(usize, Line)| {
            let name = suspects.fit_to_log(line.tenant);
            let derived = || hex::encode(&Digest::of(&line.digest.0).0[..4]).into();
            let id = line.id.map_or_else(derived, |id| suspects.fit_to_log(id));
            let (limits, terms) = limits[line.tenant];
            (line.digest, Key { tenant: Tenant { name, limits }, id, terms, expires: line.expires })
        };
        let warnings = doubt::warnings(&lines, &suspects);
        Ok(Self { by_digest: lines.iter().map(key).collect(), warnings })
    }

    /// The key that has this secret.
    pub fn find(&self, secret: &Digest) -> Option<&Key> {
        self.by_digest.get(secret)
    }

    /// In no order.
    pub fn all(&self) -> impl Iterator<Item = &Key> {
        self.by_digest.values()
    }

    pub fn count(&self) -> usize {
        self.by_digest.len()
    }

    /// The lines that are in force as keys, but may not have been meant as they read.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }
}

/// Every reason for which [`Keys::parse`] would refuse a file, of which it gives only the first.
pub fn mistakes(file: &[u8]) -> Vec<KeysError> {
    let mut found = Vec::new();
    let outcome = lines(file, |mistake| {
        found.push(mistake);
        Ok(())
    });
    found.extend(outcome.err());
    found
}

/// A new secret, and the line that has its digest. It starts as `redact` and `watch` expect a key to.
pub fn generate(tenant: &str, options: &[String]) -> Result<(String, String), String> {
    let mut random = [0; 32];
    SystemRandom::new().fill(&mut random).or(Err("the system gave no random bytes"))?;
    let secret = format!("sk-{}", hex::encode(random));
    let digest = format!("sha256:{}", hex::encode(Digest::of(secret.as_bytes()).0));
    let words: Vec<_> =
        [tenant, &digest].into_iter().chain(options.iter().map(String::as_str)).collect();
    parse_line(&words)?;
    Ok((secret, words.join(" ")))
}

/// For a client: each tenant's first secret that works and is not written as a digest, in the
/// file's order.
pub fn secrets(file: &[u8]) -> Result<Vec<(Tenant, SecretString)>, KeysError> {
    let keys = Keys::parse(file)?;
    let mut found = Vec::<(Tenant, SecretString)>::new();
    for (_, line) in lines(file, Err)? {
        let key @ Key { tenant, .. } = &keys.by_digest[&line.digest];
        if let Some(secret) = line.secret.filter(|_| !key.has_expired())
            && found.iter().all(|(earlier, _)| earlier.name != tenant.name)
        {
            found.push((tenant.clone(), secret.into()));
        }
    }
    Ok(found)
}
