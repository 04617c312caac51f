//! Each tenant's share of the memory and the processors that grammars take.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Limits, Refusal};
use crate::room::{self, Shortage};

/// What the kernel keeps for a process: its page tables, its socket and its task.
const KERNEL_BYTES: u64 = 256 << 10;

/// The right to keep one processor busy.
pub(super) type Turn = Arc<OwnedSemaphorePermit>;

pub(super) struct Ledger {
    limits: Limits,
    memory: Arc<room::Ledger>,
    accounts: Mutex<HashMap<Arc<str>, Weak<Account>>>,
}

pub(super) struct Account {
    ledger: Arc<Ledger>,
    tenant: Arc<str>,
    /// Apart, so that a tenant's replies never wait for its new schemas.
    compiles: Arc<Semaphore>,
    masks: Arc<Semaphore>,
}

/// One worker's memory. Dropping it gives that back.
pub(super) struct Claim {
    claim: room::Claim,
    account: Arc<Account>,
}

impl Ledger {
    pub fn new(limits: Limits) -> Arc<Ledger> {
        let memory = room::Ledger::new(limits.memory, true);
        Arc::new(Ledger { limits, memory, accounts: Mutex::default() })
    }

    pub fn account(self: &Arc<Ledger>, tenant: &Arc<str>) -> Arc<Account> {
        let mut accounts = self.accounts.lock().unwrap_or_else(PoisonError::into_inner);
        accounts.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = || Arc::new(Semaphore::new(self.limits.turns));
            let (ledger, compiles, masks) = (self.clone(), turns(), turns());
            let account = Arc::new(Account { ledger, tenant: tenant.clone(), compiles, masks });
            accounts.insert(tenant.clone(), Arc::downgrade(&account));
            account
        })
    }

    #[cfg(test)]
    pub fn held(&self) -> u64 {
        self.memory.held()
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
        let memory = &self.ledger.memory;
        memory.held_by(&self.tenant) <= (memory.total() - memory.held()) / 8
    }

    /// Makes room for a new worker.
    pub fn claim(self: &Arc<Account>) -> Result<Claim, Refusal> {
        let mut claim =
            Claim { claim: self.ledger.memory.claim(&self.tenant), account: self.clone() };
        claim.cover(0).map(|()| claim)
    }
}

async fn turn(turns: &Arc<Semaphore>) -> Turn {
    Arc::new(turns.clone().acquire_owned().await.expect("nothing closes the semaphore"))
}

impl Claim {
    /// Grows to what the worker says that it holds.
    pub fn cover(&mut self, bytes: u64) -> Result<(), Refusal> {
        let Limits { memory, workers, .. } = self.account.ledger.limits;
        // Each counts for at least its part of the total, so this bounds their number too.
        let bytes = bytes.saturating_add(KERNEL_BYTES).max(memory.div_ceil(workers.into()));
        let covered = self.claim.cover(self.claim.amount().max(bytes as usize));
        covered.map_err(|shortage| match shortage {
            Shortage::TooLarge(limit) | Shortage::Tenant(limit) => Refusal::TenantFull(format!(
                "this tenant's grammars are over their limit of {} MiB of memory together",
                limit >> 20
            )),
            Shortage::Server => {
                Refusal::Shortage("the server's memory for grammars is full".into())
            }
        })
    }
}
