//! What prefill gives the gateway, and the gateway gives decode. Clients can read and forge it.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use plimsoll_engine::HoldId;

use crate::{CredentialError, Error};

const VERSION: u8 = 2;

/// The version, the hold, the expiry, the address and port, and the build.
const BODY_BYTES: usize = 1 + 16 + 8 + 16 + 2 + 16;
/// Two MACs follow, each of all before it: one with the subject, then one with the tenant alone.
const TICKET_BYTES: usize = BODY_BYTES + 2 * blake3::OUT_LEN;
pub(crate) const TICKET_DIGITS: usize = 2 * TICKET_BYTES;

/// The shortest secret that a ticket key may be made from.
const MIN_SECRET_BYTES: usize = 32;

/// A digest of a worker's fingerprint: of everything that changes the bits of its KV.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Build([u8; 16]);

impl Build {
    pub fn of(fingerprint: &str) -> Build {
        let mut digest = [0; 16];
        blake3::Hasher::new().update(fingerprint.as_bytes()).finalize_xof().fill(&mut digest);
        Build(digest)
    }
}

/// A digest of a tenant and its exact prompt. A ticket's MAC covers it, but no ticket contains it,
/// so a logged ticket cannot confirm a guess at the prompt.
#[derive(Clone, Copy)]
pub(crate) struct Subject(pub [u8; 32]);

impl Subject {
    pub fn of(tenant: &str, prompt: &[u32]) -> Subject {
        let mut hasher = blake3::Hasher::new_derive_key("plimsoll hand-off subject 1");
        hasher.update(&(tenant.len() as u64).to_le_bytes()).update(tenant.as_bytes());
        let tokens: Vec<u8> = prompt.iter().flat_map(|token| token.to_le_bytes()).collect();
        Subject(hasher.update(&tokens).finalize().into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub hold: HoldId,
    /// Since the Unix epoch, in whole milliseconds.
    pub expires: Duration,
    /// Where the pages are. An address, so that no name server can redirect the pull.
    pub address: SocketAddr,
    pub build: Build,
}

impl Ticket {
    fn to_bytes(self) -> Vec<u8> {
        let ip = match self.address {
            SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
            SocketAddr::V6(address) => *address.ip(),
        };
        let (expires, port) = (self.expires.as_millis() as u64, self.address.port());
        let (hold, expires, port) =
            (self.hold.to_le_bytes(), expires.to_le_bytes(), port.to_le_bytes());
        [&[VERSION][..], &hold, &expires, &ip.octets(), &port, &self.build.0].concat()
    }

    fn from_bytes(mut body: &[u8]) -> Option<Ticket> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        take(&mut body).filter(|version| *version == [VERSION])?;
        let hold = u128::from_le_bytes(take(&mut body)?);
        let expires = Duration::from_millis(u64::from_le_bytes(take(&mut body)?));
        let ip = Ipv6Addr::from(take::<16>(&mut body)?).to_canonical();
        let address = SocketAddr::new(ip, u16::from_le_bytes(take(&mut body)?));
        Some(Ticket { hold, expires, address, build: Build(take(&mut body)?) })
    }
}

/// The keys that authenticate tickets. The first signs and all verify, so that they can rotate.
pub(crate) struct TicketKeys(Vec<[u8; 32]>);

impl TicketKeys {
    /// One secret a line. A line that starts with `#` is a comment.
    pub fn parse(text: &str) -> Result<TicketKeys, CredentialError> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        let secrets = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let key = |(line, secret): (usize, &str)| {
            let mut words = secret.split_whitespace();
            if !words.next().is_some_and(|first| first.contains(char::is_alphanumeric)) {
                return Err(CredentialError::NotAKey(line));
            }
            if secret.len() < MIN_SECRET_BYTES {
                return Err(CredentialError::ShortKey { line, least: MIN_SECRET_BYTES });
            }
            if words.next().is_some() || !secret.starts_with(char::is_alphanumeric) {
                tracing::warn!(
                    "line {line} of the ticket keys is taken whole as a secret; to make it a \
                     comment, start it with `#`"
                );
            }
            Ok(blake3::derive_key("plimsoll hand-off ticket key 1", secret.as_bytes()))
        };
        let keys = secrets.map(key).collect::<Result<Vec<_>, _>>()?;
        if keys.is_empty() { Err(CredentialError::NoKey) } else { Ok(TicketKeys(keys)) }
    }

    pub fn sign(&self, ticket: Ticket, tenant: &str, subject: &Subject) -> String {
        let mut bytes = ticket.to_bytes();
        for subject in [subject, &Subject::of(tenant, &[])] {
            bytes.extend(mac(&self.0[0], &bytes, subject).as_bytes());
        }
        hex::encode(bytes)
    }

    /// A ticket for this tenant's exact prompt, which allows its pages to be read.
    pub fn verify(
        &self,
        text: &str,
        subject: &Subject,
        build: Build,
        now: Duration,
    ) -> Result<Ticket, Error> {
        self.open(text, BODY_BYTES, subject, build, now)
    }

    /// A ticket for any prompt of this tenant's, which allows its pages to be freed.
    pub fn verify_owner(
        &self,
        text: &str,
        tenant: &str,
        build: Build,
        now: Duration,
    ) -> Result<Ticket, Error> {
        self.open(text, BODY_BYTES + blake3::OUT_LEN, &Subject::of(tenant, &[]), build, now)
    }

    /// No field of a ticket is looked at before the MAC that starts at `at` has been checked.
    fn open(
        &self,
        text: &str,
        at: usize,
        subject: &Subject,
        build: Build,
        now: Duration,
    ) -> Result<Ticket, Error> {
        let mut bytes = [0; TICKET_BYTES];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| Error::InvalidTicket)?;
        let (body, tag) = bytes[..at + blake3::OUT_LEN].split_at(at);
        // `blake3::Hash` compares in constant time.
        if !self.0.iter().any(|key| mac(key, body, subject) == *tag) {
            return Err(Error::InvalidTicket);
        }
        match Ticket::from_bytes(body) {
            Some(ticket) if ticket.build == build && ticket.expires <= now => Err(Error::Expired),
            Some(ticket) if ticket.build == build => Ok(ticket),
            _ => Err(Error::OtherBuild),
        }
    }
}

fn mac(key: &[u8; 32], body: &[u8], subject: &Subject) -> blake3::Hash {
    blake3::Hasher::new_keyed(key).update(body).update(&subject.0).finalize()
}
