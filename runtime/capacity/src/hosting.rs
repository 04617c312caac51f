//! The host's memory that tenants can make a worker hold, outside its pool.

use crate::{Bytes, Tokens};

/// The least that serves any model, and what each token of the window needs in its largest request.
const LEAST: u64 = 64 << 20;
const PER_TOKEN: u64 = 2 << 10;
/// A GPU worker's reserve is on its devices, so this much of its host is assumed instead.
const BESIDE_A_GPU: u64 = 1 << 30;

/// One worker's totals. The plan shows them and the server enforces them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hosting {
    /// Connections, bodies, requests that wait or run, and unread replies.
    pub requests: Bytes,
    /// Requests while they are parsed and tokenized, and replies while they are written.
    pub workspace: Bytes,
    /// The processes that compile and enforce grammars.
    pub grammars: Bytes,
}

impl Hosting {
    /// The connections that may be open, unless a flag says otherwise.
    pub const CONNECTIONS: u32 = 4_096;

    /// `reserve` is a CPU worker's. Three sixteenths of it are left for the program itself.
    pub const fn new(reserve: Option<Bytes>, context: Tokens, batch: u32) -> Hosting {
        let offered = match reserve {
            Some(Bytes(reserve)) => reserve,
            None => BESIDE_A_GPU,
        };
        let sixteenth = larger(offered, larger(LEAST, context.0.saturating_mul(PER_TOKEN))) / 16;
        Hosting {
            requests: Bytes(10 * sixteenth),
            workspace: Bytes(3 * sixteenth),
            grammars: Bytes(larger(1_024, 8 * batch as u64) << 20),
        }
    }

    pub const fn total(&self) -> Bytes {
        Bytes(self.requests.0 + self.workspace.0 + self.grammars.0)
    }

    /// The most of a total that one tenant may have.
    pub const fn ceiling(total: u64) -> u64 {
        total.div_ceil(2)
    }
}

const fn larger(a: u64, b: u64) -> u64 {
    if a > b { a } else { b }
}
