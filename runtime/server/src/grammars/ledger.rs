//! Each tenant's share of the memory and the processors that grammars take.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Limits, Refusal};

/// What the kernel keeps for a process: its page tables, its socket and its task.
const KERNEL_BYTES: u64 = 256 << 10;

/// The right to keep one processor busy.
pub(super) type Turn = Arc<OwnedSemaphorePermit>;

/// A tenant may hold no more than it leaves free. So one alone gets half of the total, and however
/// much the others have taken, some is left for a newcomer.
pub(super) struct Ledger {
    limits: Limits,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    held: u64,
    accounts: HashMap<Arc<str>, Weak<Account>>,
}

pub(super) struct Account {
    ledger: Arc<Ledger>,
    /// Changed only under the ledger's lock.
    held: AtomicU64,
    /// Apart, so that a tenant's replies never wait for its new schemas.
    compiles: Arc<Semaphore>,
    masks: Arc<Semaphore>,
}

/// One worker's memory. Dropping it gives that back.
pub(super) struct Claim {
    account: Arc<Account>,
    bytes: u64,
}

impl Ledger {
    pub fn new(limits: Limits) -> Arc<Ledger> {
        Arc::new(Ledger { limits, books: Mutex::default() })
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn account(self: &Arc<Ledger>, tenant: &Arc<str>) -> Arc<Account> {
        let accounts = &mut self.books().accounts;
        accounts.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = || Arc::new(Semaphore::new(self.limits.turns));
            let (ledger, held) = (self.clone(), AtomicU64::new(0));
            let account = Arc::new(Account { ledger, held, compiles: turns(), masks: turns() });
            accounts.insert(tenant.clone(), Arc::downgrade(&account));
            account
        })
    }

    #[cfg(test)]
    pub fn held(&self) -> u64 {
        self.books().held
    }
}

impl Account {
    pub async fn compile_turn(&self) -> Turn {
        turn(&self.compiles).await
    }

    pub async fn mask_turn(&self) -> Turn {
        turn(&self.masks).await
    }

    /// Whether requests that have not started may keep their workers. Most of a tenant's share is
    /// kept for those that run.
    pub fn has_room_to_spare(&self) -> bool {
        let free = self.ledger.limits.memory - self.ledger.books().held;
        self.held.load(Relaxed) <= free / 8
    }

    /// Makes room for a new worker.
    pub fn claim(self: &Arc<Account>) -> Result<Claim, Refusal> {
        let mut claim = Claim { account: self.clone(), bytes: 0 };
        claim.cover(0).map(|()| claim)
    }
}

async fn turn(turns: &Arc<Semaphore>) -> Turn {
    Arc::new(turns.clone().acquire_owned().await.expect("nothing closes the semaphore"))
}

impl Claim {
    /// Grows to what the worker says that it holds.
    pub fn cover(&mut self, bytes: u64) -> Result<(), Refusal> {
        let Account { ledger, held, .. } = &*self.account;
        let Limits { memory, workers, .. } = ledger.limits;
        // Each counts for at least its part of the total, so this bounds their number too.
        let bytes = bytes.saturating_add(KERNEL_BYTES).max(memory.div_ceil(workers.into()));
        let more = bytes.saturating_sub(self.bytes);
        if more == 0 {
            return Ok(());
        }
        let mut books = ledger.books();
        let own = held.load(Relaxed).saturating_add(more);
        if own > memory / 2 {
            let limit = (memory / 2) >> 20;
            return Err(Refusal::TenantFull(format!(
                "this tenant's grammars are over their limit of {limit} MiB of memory together"
            )));
        }
        if own > memory.saturating_sub(books.held + more) {
            return Err(Refusal::Shortage("the server's memory for grammars is full".into()));
        }
        held.store(own, Relaxed);
        (books.held, self.bytes) = (books.held + more, bytes);
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut books = self.account.ledger.books();
        books.held -= self.bytes;
        self.account.held.fetch_sub(self.bytes, Relaxed);
    }
}
