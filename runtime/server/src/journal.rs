//! The audit records, and their log lines, that tell of the process and not of one request.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, mem};

use anyhow::Result;
use plimsoll_engine::Health;
use plimsoll_tenancy::audit::{Author, Note, Serving};
use plimsoll_tenancy::keys::{Changes, Keys};
use tokio::time::sleep;

use crate::accounts::Account;
use crate::state::{State, status_of};

/// A change in the engine is recorded within this time.
const ENGINE_INTERVAL: Duration = Duration::from_millis(200);
/// How often the pool is searched for idle tenants' pages.
const POOL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Journal {
    state: Arc<State>,
    recorded: Mutex<Recorded>,
}

/// What the records so far have said.
struct Recorded {
    keys: Arc<Keys>,
    health: Health,
    canaries: u64,
    stamp_failures: u64,
}

/// This process's names. Call it before the sandbox hides the host's.
pub fn author(name: Option<String>, port: u16) -> Result<Author> {
    let worker = name.unwrap_or_else(|| {
        let host = fs::read_to_string("/proc/sys/kernel/hostname");
        format!("{}:{port}", host.as_deref().unwrap_or("localhost").trim())
    });
    Ok(Author { worker, run: format!("{:016x}", getrandom::u64()?) })
}

impl Journal {
    /// Records the start, and follows the engine until the runtime from which this is called ends.
    pub fn start(state: Arc<State>) -> Arc<Journal> {
        let recorded = Recorded {
            keys: Arc::default(),
            health: Health::Ready,
            canaries: 0,
            stamp_failures: 0,
        };
        let journal = Arc::new(Journal { state, recorded: Mutex::new(recorded) });
        let state = &journal.state;
        let serving = Serving {
            model: &state.model_names[0],
            role: state.split.role(),
            version: crate::VERSION,
            fingerprint: &state.fingerprint,
            weights_digest: &state.weights_digest,
            cache_seconds: state.cache_seconds(),
            sandbox: &state.guards.sandbox,
        };
        journal.note(&Note::Start { serving });
        journal.look_at_keys();
        journal.look_at_engine();
        tokio::spawn(journal.clone().follow_engine());
        if state.guards.audit.is_some() {
            tokio::spawn(journal.clone().follow_pool());
        }
        journal
    }

    /// Call it once no request is left.
    pub fn stop(&self) {
        self.look_at_engine();
        self.note(&Note::Stop);
    }

    pub fn note(&self, note: &Note) {
        self.state.guards.audit.iter().for_each(|log| log.note(note));
    }

    /// Records how the keys in force differ from those last recorded, if they do.
    pub fn look_at_keys(&self) {
        let Some(keys) = self.state.guards.keys.as_ref().map(|keys| keys.current()) else { return };
        let old = mem::replace(&mut self.recorded().keys, keys.clone());
        let changes @ Changes { in_force, revoked, changed, granted, .. } =
            keys.changes_since(&old);
        if !changes.keys.is_empty() {
            tracing::info!(in_force, revoked, changed, granted, "keys");
            self.note(&Note::Keys(&changes));
        }
    }

    fn recorded(&self) -> MutexGuard<'_, Recorded> {
        self.recorded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn follow_engine(self: Arc<Self>) {
        loop {
            sleep(ENGINE_INTERVAL).await;
            self.look_at_engine();
        }
    }

    fn look_at_engine(&self) {
        let mut recorded = self.recorded();
        // In this order, so that no canary is recorded after the quarantine that followed it.
        let (health, stats) = (self.state.engine.health(), self.state.engine.stats());
        if mem::replace(&mut recorded.stamp_failures, stats.stamp_failures) < stats.stamp_failures {
            self.note(&Note::StampFailure { failures: stats.stamp_failures });
        }
        if mem::replace(&mut recorded.canaries, stats.canaries) < stats.canaries {
            self.note(&Note::Canary { passed: stats.canaries });
        }
        if health == Health::Stopped || mem::replace(&mut recorded.health, health.clone()) == health
        {
            return;
        }
        match &health {
            Health::Ready => tracing::info!("the engine is ready again"),
            _ => tracing::error!("{health}"),
        }
        self.note(&match &health {
            Health::Quarantined(reason) => Note::Quarantine { reason },
            _ => Note::Health { status: status_of(&health) },
        });
    }

    /// The engine is asked, since a lifetime says only when pages ought to be gone: a slow transfer
    /// or a stalled step keeps them longer, and a halted engine for good.
    async fn follow_pool(self: Arc<Self>) {
        loop {
            sleep(POOL_INTERVAL).await;
            let idle: Vec<_> =
                self.state.accounts.all().into_iter().filter_map(Account::idle).collect();
            if idle.is_empty() {
                continue;
            }
            let Some(census) = self.state.census().await else { return };
            for idle in idle {
                if census.is_scrubbed && !census.tenants.contains_key(&idle.account.name) {
                    idle.clear(|tenant| self.note(&Note::Cleared { tenant }));
                }
            }
        }
    }
}
