//! What every request's task shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Instant, SystemTime};

use axum::http::HeaderValue;
use plimsoll_capacity::Capacity;
use plimsoll_engine::{Census, Engine, Health, Tenant};
use plimsoll_tenancy::Watched;
use plimsoll_tenancy::audit::{AuditLog, Unwritable};
use plimsoll_tenancy::keys::{Digest, Keys, Terms};
use plimsoll_tenancy::sandbox::Enforced;
use plimsoll_text::{LoadError, Text, Tripwire};
use tokio::sync::{oneshot, watch};

use crate::accounts::{Account, Accounts, Booked};
use crate::api::Live;
use crate::deployment::Deployment;
use crate::grammars::Grammars;
use crate::http::Trace;
use crate::metrics::Metrics;
use crate::model::{Identity, Model};
pub use crate::recorder::{Outcome, Recorder};
use crate::room::Room;
use crate::split::{Split, Tickets};

/// A serving process.
pub struct State {
    pub deployment: &'static Deployment,
    pub capacity: Capacity,
    pub engine: Engine,
    pub text: Arc<Text>,
    pub tripwire: Option<Arc<Tripwire>>,
    pub grammars: Grammars,
    /// The names that requests may give as their `model`; never empty.
    pub model_names: Vec<String>,
    /// A digest of everything that changes an answer's bits.
    pub fingerprint: String,
    pub weights_digest: String,
    /// In seconds since 1970.
    pub started: u64,
    pub guards: Guards,
    pub room: Room,
    pub metrics: Arc<Metrics>,
    pub split: Split,
    pub live: Arc<Live>,
    pub accounts: Accounts,
    /// Changes after each attempt to read the keys or other credentials again.
    pub reloads: watch::Sender<()>,
    draining: AtomicBool,
}

/// What stands between tenants, outside the engine.
pub struct Guards {
    /// `None` lets anyone in, as one tenant.
    pub keys: Option<Arc<Watched<Keys>>>,
    pub audit: Option<Arc<AuditLog>>,
    pub sandbox: Enforced,
    /// The origins whose pages a browser may let read replies.
    pub origins: Vec<HeaderValue>,
}

/// Who sent a request. Every closed route has it as an extension.
#[derive(Clone)]
pub struct Caller {
    pub tenant: Tenant,
    pub terms: Terms,
    pub account: Arc<Account>,
    pub key_id: Arc<str>,
    /// `None` on a server without keys.
    pub secret: Option<Digest>,
    /// Made here, so that no client can choose it.
    pub request_id: Arc<str>,
    pub trace: Trace,
    pub arrived: Instant,
    /// Only at a decode worker.
    pub tickets: Option<Tickets>,
}

impl State {
    pub fn new(
        deployment: &'static Deployment,
        model: Model,
        identity: Identity,
        model_names: Vec<String>,
        guards: Guards,
        room: Room,
        grammars: Grammars,
    ) -> Result<Self, LoadError> {
        Ok(Self {
            deployment,
            capacity: model.engine.info().capacity,
            engine: model.engine,
            text: Arc::new(model.text),
            metrics: Arc::new(Metrics::new(&model_names[0], deployment.watch())),
            tripwire: Tripwire::new(deployment.watch())?.map(Arc::new),
            grammars,
            model_names,
            fingerprint: identity.fingerprint,
            weights_digest: identity.weights_digest,
            started: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
            guards,
            room,
            split: Split::default(),
            live: Arc::default(),
            accounts: Accounts::default(),
            reloads: watch::Sender::new(()),
            draining: AtomicBool::new(false),
        })
    }

    /// Records that a request is about to go to the engine. After an error it must not.
    pub async fn record(
        &self,
        caller: &Caller,
        prompt: usize,
        booked: Booked,
    ) -> Result<Recorder, Unwritable> {
        Recorder::admit(self, caller, prompt as u64, booked).await
    }

    /// How long an unused prefix stays cached.
    pub fn cache_seconds(&self) -> u64 {
        self.deployment.prefix_cache.unwrap_or(0)
    }

    /// What each tenant has in the engine after its current step; `None` once it has halted.
    pub async fn census(&self) -> Option<Census> {
        let (reply, census) = oneshot::channel();
        self.engine.census(|census| _ = reply.send(census));
        census.await.ok()
    }

    /// Waits until the caller's key is gone, or is another tenant's.
    pub async fn revoked(&self, caller: &Caller) {
        let is_revoked = |(): &()| {
            self.guards.keys.as_ref().zip(caller.secret).is_some_and(|(keys, secret)| {
                keys.current().find(&secret).is_none_or(|key| key.tenant.name != caller.tenant.name)
            })
        };
        _ = self.reloads.subscribe().wait_for(is_revoked).await;
    }

    /// From now on, new requests are refused.
    pub fn drain(&self) {
        self.draining.store(true, Ordering::SeqCst);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }

    /// Why it cannot serve, as a word for programs and a reason for people. Load is never a reason.
    pub fn obstacle(&self) -> Option<(&'static str, String)> {
        let health = self.engine.health();
        match health {
            Health::Ready | Health::Stopped if self.is_draining() => {
                Some(("draining", "the server is stopping".into()))
            }
            Health::Ready if self.grammars.is_lost() => {
                Some(("grammars", "the process that compiles grammars was killed".into()))
            }
            Health::Ready => {
                let is_refusing = self.guards.audit.as_ref().is_some_and(|log| log.is_refusing());
                is_refusing.then(|| ("audit_log", Unwritable.to_string()))
            }
            _ => Some((status_of(&health), health.to_string())),
        }
    }
}

/// The engine's health, as a word for programs.
pub fn status_of(health: &Health) -> &'static str {
    match health {
        Health::Ready => "ready",
        Health::Stalled => "stalled",
        Health::Fault(_) => "device_fault",
        Health::Quarantined(_) => "quarantined",
        Health::Stopped => "stopped",
    }
}
