//! Plimsoll's verified prefill-to-decode KV transfer.
//!
//! A [`Prefill`] worker holds a prompt's pages and answers with a ticket. A [`Decode`] worker
//! checks the ticket against the prompt that it tokenized itself, pulls the rows over mutual TLS,
//! and has its own engine write and count them. Whatever goes wrong, no row is read: the prompt is
//! computed again, or the request fails.

mod client;
mod credentials;
mod decode;
mod error;
mod peers;
mod prefill;
mod protocol;
mod sightings;
mod ticket;

mod proto {
    tonic::include_proto!("plimsoll.handoff");
}

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use plimsoll_engine::Engine;

pub use credentials::{Credentials, Files, Role};
pub use decode::{Claims, Decode};
pub use error::{CredentialError, Error};
pub use prefill::{Offer, Prefill};
pub use sightings::Sightings;

/// The largest HTTP/2 frame. The default, 16 KiB, costs a system call for each.
const FRAME_BYTES: u32 = 1 << 20;

/// What both ends of a hand-off need.
#[derive(Clone)]
pub struct Worker {
    pub engine: Engine,
    /// Everything that changes bits. Workers with different fingerprints exchange nothing.
    pub fingerprint: Arc<str>,
    /// The current secrets.
    pub credentials: Arc<dyn Fn() -> Arc<Credentials> + Send + Sync>,
    /// How long the peer may make no progress.
    pub patience: Duration,
    /// The file descriptors that its connections may take: at least two.
    pub sockets: usize,
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests;
