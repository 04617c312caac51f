//! The host's memory that tenants can make a worker hold, outside its pool.

use crate::{Bytes, Tokens};

/// The least that serves any model, and what each token of the window needs in its largest request.
const LEAST: u64 = 64 << 20;
const PER_TOKEN: u64 = 2 << 10;
/// A GPU worker's reserve is on its devices, so this much of its host is assumed instead.
const BESIDE_A_GPU: u64 = 1 << 30;
/// What preparing a body is assumed to take for each of its bytes. White space, the costliest
/// known, takes 94 with SmolLM2's tokenizer.
const PER_BODY_BYTE: u64 = 96;

/// One worker's totals. The plan shows them and the server enforces them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hosting {
    /// Busy connections, bodies, requests that wait or run, and unread replies.
    pub requests: Bytes,
    /// Requests while they are parsed and tokenized, and replies while they are written.
    pub workspace: Bytes,
    /// The processes that compile and enforce grammars.
    pub grammars: Bytes,
    /// Preparing the costliest body. Those that outgrow the workspace go one at a time.
    pub one_body: Bytes,
}

impl Hosting {
    /// The connections that may be open, unless a flag says otherwise.
    pub const CONNECTIONS: u32 = 4_096;
    /// A connection's task and buffers, and what TLS adds to them.
    pub const CONNECTION_BYTES: usize = 20 << 10;
    pub const TLS_BYTES: usize = 44 << 10;
    /// What a request's headers, its task and any error add to its connection.
    pub const REQUEST_BYTES: usize = 12 << 10;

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
            one_body: Bytes(Hosting::body_bytes(context).saturating_mul(PER_BODY_BYTE)),
        }
    }

    /// The largest body. Text is about four bytes a token, and six bytes a character at worst once
    /// escaped.
    pub const fn body_bytes(context: Tokens) -> u64 {
        context.0.saturating_mul(32).saturating_add(2 << 20)
    }

    /// The connections that no tenant answers for. They take nothing from `requests`.
    pub const fn idle(&self) -> Bytes {
        Bytes(self.requests.0 / 2)
    }

    /// What is shared out among tenants.
    pub const fn total(&self) -> Bytes {
        Bytes(self.requests.0 + self.workspace.0 + self.grammars.0)
    }

    /// The total, with the idle connections and the costliest body.
    pub const fn peak(&self) -> Bytes {
        Bytes(self.total().0.saturating_add(self.idle().0).saturating_add(self.one_body.0))
    }

    /// The part of a tenant's share that work which has not begun may take.
    pub const fn for_new_work(share: u64) -> u64 {
        share - share / 4
    }

    /// The most of a total that one tenant may have.
    pub const fn ceiling(total: u64) -> u64 {
        total.div_ceil(2)
    }
}

const fn larger(a: u64, b: u64) -> u64 {
    if a > b { a } else { b }
}
