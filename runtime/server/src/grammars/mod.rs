//! Compiles grammars and computes their masks, in worker processes.
//!
//! ```text
//! first worker ── a copy for each request, which compiles ── a copy for each choice, which masks
//! ```
//!
//! Nothing is ever written back up that tree. So every compilation starts from the same state, and
//! every choice from its own request's, and no refusal depends on what else has run. The kernel
//! holds each worker to its memory, `process` to its time, and `ledger` each tenant to its share.

mod guide;
mod ledger;
mod process;
mod program;
mod wire;

#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use plimsoll_capacity::{Hosting, Tokens};
use plimsoll_tenancy::worker;
use plimsoll_text::{Compiler, Lexicon, Source};
use tokio::sync::Mutex;
use tokio::time::timeout;

pub use guide::{Guide, Verdict};
use ledger::{Account, Ledger, Turn};
use process::Process;
use wire::{Mask, Step};

/// The memory that compiling one request's grammar may take, and what each choice may add to that.
const COMPILE_BYTES: u64 = 128 << 20;
const CHOICE_BYTES: u64 = 64 << 20;

/// With less, a tenant could not have the largest grammar and one choice of it.
pub const LEAST_MEBIBYTES: i64 = 768;

/// The limits that do not belong to a schema.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The memory of all workers, and their number.
    pub memory: u64,
    pub workers: u32,
    /// The grammars that one tenant may compile at once, and likewise its masks.
    pub turns: usize,
    /// The processor time for compiling, or for one mask.
    pub time: Duration,
    /// How long a request may take to get its turn and compile.
    pub wait: Duration,
}

impl Limits {
    /// `sequences` is the most that a step takes.
    pub fn new(mebibytes: Option<u32>, sequences: usize, wait: Duration) -> Limits {
        let planned = Hosting::new(None, Tokens(0), sequences as u32).grammars;
        let mebibytes = mebibytes.unwrap_or((planned.0 >> 20) as u32);
        // No worker is smaller than half a mebibyte.
        let (memory, workers) = (u64::from(mebibytes) << 20, mebibytes.saturating_mul(2));
        let turns = (crate::model::cores() / 2).clamp(1, 8);
        Limits { memory, workers, turns, time: Duration::from_secs(4), wait }
    }
}

/// Why a grammar has no mask. It may quote the schema, so it goes to the client and to no log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The request's own fault, which it would meet on any server under any load.
    Schema(String),
    /// Time is not counted exactly, so the same request might pass another time.
    Slow(String),
    /// The tenant's other grammars leave no room for it.
    TenantFull(String),
    /// The server's own shortage.
    Shortage(String),
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Refusal::Schema(why) | Refusal::Slow(why) => {
                write!(f, "the schema cannot be enforced: {why}")
            }
            Refusal::TenantFull(why) | Refusal::Shortage(why) => f.write_str(why),
        }
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Refusal {
        tracing::error!(%error, "a grammar's process could not start, or ended unasked");
        Refusal::Shortage("the server is short of memory or processes for grammars".into())
    }
}

/// The first worker, before it knows the model's tokens. It is an error if it could not start.
pub struct Nursery(io::Result<UnixStream>);

impl Nursery {
    /// Call it before any thread starts or any key is read.
    pub fn spawn(is_sandboxed: bool) -> Nursery {
        let main = move |link| program::run(link, is_sandboxed);
        Nursery(worker::spawn("plimsoll-schema", Compiler::STACK_BYTES, main))
    }
}

/// The server's way to its grammars.
pub struct Grammars(Arc<Shared>);

struct Shared {
    first: io::Result<UnixStream>,
    ledger: Arc<Ledger>,
    limits: Limits,
}

/// One request's grammar, which each of its choices starts from.
pub struct Compiled {
    shared: Arc<Shared>,
    account: Arc<Account>,
    source: Vec<u8>,
    first_mask: Mask,
    /// `None` while the request waits in a long queue: it is compiled again when it is needed.
    process: Mutex<Option<Process>>,
}

impl Grammars {
    /// A server whose first worker did not start still serves everything else.
    pub fn new(Nursery(first): Nursery, lexicon: &Lexicon, limits: Limits) -> Grammars {
        let lexicon = worker::framed(&wire::write_lexicon(lexicon));
        let first = first.and_then(|mut first| first.write_all(&lexicon).map(|()| first));
        if let Err(error) = &first {
            tracing::error!(%error, "no process could start for grammars, so they will get 503");
        }
        Grammars(Arc::new(Shared { first, ledger: Ledger::new(limits), limits }))
    }

    /// Whether the first worker has been killed. The sandbox allows no other to take its place.
    pub fn is_lost(&self) -> bool {
        self.0.first.as_ref().is_ok_and(worker::has_hung_up)
    }

    /// Dropping the future stops the work.
    pub async fn compile(
        &self,
        tenant: &Arc<str>,
        source: Source,
    ) -> Result<Arc<Compiled>, Refusal> {
        let (shared, account) = (self.0.clone(), self.0.ledger.account(tenant));
        let source = wire::write_source(&{ source });
        let compile =
            async { shared.compile(&account, &source, account.compile_turn().await).await };
        let late = |_| Refusal::Shortage("the schema waited longer than the server allows".into());
        let (process, first_mask) = timeout(shared.limits.wait, compile).await.map_err(late)??;
        let process = Mutex::new(account.has_room_to_spare().then_some(process));
        Ok(Arc::new(Compiled { shared, account, source, first_mask, process }))
    }
}

impl Shared {
    async fn compile(
        &self,
        account: &Arc<Account>,
        source: &[u8],
        turn: Turn,
    ) -> Result<(Process, Mask), Refusal> {
        let first = self.first.as_ref().map_err(|error| io::Error::from(error.kind()))?;
        let mut process = Process::copy_of(first, account, self.limits.time)?;
        match process.ask(source, turn).await? {
            Some(Step::Next(mask)) => Ok((process, mask)),
            Some(Step::Complete) => Err(io::Error::from(io::ErrorKind::InvalidData).into()),
            None => Err(over_memory(COMPILE_BYTES, "compiling")),
        }
    }
}

impl Compiled {
    /// A worker that stands at the start of a reply.
    async fn begin(&self, turn: &Turn) -> Result<Process, Refusal> {
        let Compiled { shared, account, source, .. } = self;
        let process = &mut *self.process.lock().await;
        let process = match process {
            Some(process) => process,
            None => process.insert(shared.compile(account, source, turn.clone()).await?.0),
        };
        Process::copy_of(&*process, account, shared.limits.time)
    }
}

fn over_memory(bytes: u64, work: &str) -> Refusal {
    Refusal::Schema(format!("it is over the limit of {} MiB of memory for {work}", bytes >> 20))
}
