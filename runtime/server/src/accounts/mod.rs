//! What the server remembers of each tenant between its requests. Only a key makes a tenant, so the
//! keys files bound their number.

mod budget;
mod totals;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use budget::{Booked, Budget, HEADERS as RATE_HEADERS, OverLimit};
pub use totals::Totals;

#[derive(Default)]
pub struct Accounts(Mutex<BTreeMap<Arc<str>, Arc<Account>>>);

#[derive(Default)]
pub struct Account {
    pub name: Arc<str>,
    pub budget: Budget,
    totals: Mutex<Totals>,
    requests: Mutex<Requests>,
}

#[derive(Default)]
struct Requests {
    begun: u64,
    ended: u64,
    /// How many had begun when the pool was last found to have nothing of the tenant's.
    cleared: u64,
}

/// A request, from before its first audit record is queued until after its second is.
pub struct Open(Arc<Account>);

/// A tenant that had no open request at some moment, and may have left pages.
pub struct Idle {
    pub account: Arc<Account>,
    begun: u64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Accounts {
    pub fn of(&self, name: &Arc<str>) -> Arc<Account> {
        let new = || Arc::new(Account { name: name.clone(), ..Account::default() });
        lock(&self.0).entry(name.clone()).or_insert_with(new).clone()
    }

    /// By name.
    pub fn all(&self) -> Vec<Arc<Account>> {
        lock(&self.0).values().cloned().collect()
    }
}

impl Account {
    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        lock(&self.totals)
    }

    pub fn open(self: Arc<Self>) -> Open {
        lock(&self.requests).begun += 1;
        Open(self)
    }

    pub fn idle(self: Arc<Self>) -> Option<Idle> {
        let Requests { begun, ended, cleared } = *lock(&self.requests);
        (ended == begun && cleared < begun).then_some(Idle { account: self, begun })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        lock(&self.0.requests).ended += 1;
    }
}

impl Idle {
    /// Calls `record` unless a request has begun since that moment. None can begin during the call.
    pub fn clear(self, record: impl FnOnce(&str)) {
        let mut requests = lock(&self.account.requests);
        if requests.begun == self.begun {
            requests.cleared = self.begun;
            record(&self.account.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_is_cleared_once_and_never_across_a_request() {
        let ann = Accounts::default().of(&"ann".into());
        let idle = || ann.clone().idle();
        assert!(idle().is_none());
        let open = ann.clone().open();
        assert!(idle().is_none());
        drop(open);
        let stale = idle().unwrap();
        drop(ann.clone().open());
        let mut records = 0;
        stale.clear(|_| records += 10);
        idle().unwrap().clear(|_| records += 1);
        assert!(records == 1 && idle().is_none());
    }
}
