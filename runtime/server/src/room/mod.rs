//! What tenants may make the server hold.
//!
//! Whatever lasts as long as a client or the queue pleases has a [`Claim`] on a ledger: a
//! connection, a body, a job, the engine's events, a reply. Work that ends by itself takes a turn
//! in the [`Workspace`].

mod ledger;
mod workspace;

use std::sync::Arc;

use axum::http::StatusCode;
use bytes::Bytes;
use plimsoll_capacity::Hosting;

use crate::api::limits;
pub use ledger::{Claim, Ledger, Shortage};
pub use workspace::{Turn, Workspace};

/// One tenant's bodies may together take as much memory as this many of the largest.
const LARGEST_BODIES: usize = 32;

pub struct Room {
    /// In bytes.
    pub memory: Arc<Ledger>,
    /// Those that are carrying a tenant's request or its reply.
    pub connections: Arc<Ledger>,
    /// What the other connections may hold together. It is no part of `memory`.
    pub idle_bytes: usize,
    pub workspace: Workspace,
}

impl Room {
    /// Without keys, there is one tenant, who may have everything.
    pub fn new(hosting: Hosting, window: usize, connections: u32, has_keys: bool) -> Room {
        let memory = Ledger::new(hosting.requests.0, has_keys);
        // Well under the ceiling, so that a burst of bodies waits and is not refused.
        let bodies =
            (memory.ceiling() as usize / 3).min(LARGEST_BODIES * limits::body_bytes(window));
        Room {
            memory,
            connections: Ledger::new(connections.into(), has_keys),
            idle_bytes: hosting.idle().0 as usize,
            workspace: Workspace::new(hosting.workspace.0 as usize, bodies),
        }
    }
}

/// A status, an error code and a message.
pub type Refusal = (StatusCode, &'static str, String);

impl Shortage {
    pub fn of_memory(self) -> Refusal {
        let over = |what, limit| {
            format!("{what} over a tenant's limit of {limit} bytes of request memory")
        };
        match self {
            Shortage::TooLarge(limit) => {
                let message = over("this request, with its reply, is", limit);
                (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
            }
            Shortage::Tenant(limit) => {
                let message = over("this tenant's requests and unread replies are", limit);
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message)
            }
            Shortage::Server => overloaded("the server's request memory is full"),
        }
    }

    pub fn of_connections(self) -> Refusal {
        match self {
            Shortage::TooLarge(limit) | Shortage::Tenant(limit) => {
                let message = format!("this tenant has its limit of {limit} connections");
                (StatusCode::TOO_MANY_REQUESTS, "too_many_connections", message)
            }
            Shortage::Server => overloaded("the server has its limit of connections"),
        }
    }
}

fn overloaded(message: &str) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, "overloaded", message.into())
}

/// Text for a client, which keeps its claim until the last of it has been sent or abandoned.
pub fn charged(text: String, claim: impl Into<Arc<Claim>>) -> Bytes {
    struct Charged {
        text: String,
        _claim: Arc<Claim>,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }
    Bytes::from_owner(Charged { text, _claim: claim.into() })
}
