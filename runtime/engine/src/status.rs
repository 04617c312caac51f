//! The engine's settings, health and statistics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::TenantLimits;

/// What an operator may choose. Sizes come from the backend's proof, never from here.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The spec's ceilings for every tenant. A tenant's own limits can only lower them.
    pub tenant: TenantLimits,
    /// The most requests that may wait, over all tenants.
    pub max_queued: u32,
    /// How long a request may wait to start.
    pub queue_timeout: Duration,
    /// How long an unused prefix stays cached; `None` turns the cache off.
    pub prefix_cache: Option<Duration>,
    /// The time between canaries; `None` leaves only those at start-up and after a failed stamp.
    pub canary_interval: Option<Duration>,
    /// How long one step may take before the engine counts as stalled.
    pub stall_after: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            tenant: TenantLimits::default(),
            max_queued: 1024,
            queue_timeout: Duration::from_secs(300),
            prefix_cache: Some(Duration::from_secs(300)),
            canary_interval: Some(Duration::from_secs(60)),
            stall_after: Duration::from_secs(120),
        }
    }
}

/// Whether the engine can serve. Load never changes it. The last three are final.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Health {
    #[error("ready")]
    Ready,
    #[error("the engine has stalled: a step has not ended in the time allowed")]
    Stalled,
    #[error("the device has failed: {0}")]
    Fault(String),
    #[error("the server is quarantined: {0}")]
    Quarantined(String),
    #[error("the engine has stopped")]
    Stopped,
}

/// A snapshot for metrics, at most one step old. It says nothing about any one tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Sequences that hold a place in the batch.
    pub running: u64,
    /// Sequences that have not started, or were preempted.
    pub waiting: u64,
    /// The pages that requests can use. Like the next two, it counts those of every group.
    pub pool_pages: u64,
    /// Pages that a sequence or a hand-off holds. Zero when idle.
    pub used_pages: u64,
    /// Pages that only the prefix cache holds.
    pub cached_pages: u64,
    /// Prompts whose pages await a decode worker.
    pub held: u64,

    /// The rest count from start-up. Prompt tokens are those of sequences that started.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Prompt tokens whose KV came from a prefill worker.
    pub imported_tokens: u64,
    /// Prompt tokens that a decode worker computed for want of a hand-off.
    pub recomputed_tokens: u64,
    pub generated_tokens: u64,
    pub steps: u64,
    pub preemptions: u64,
    pub stamp_failures: u64,
    pub canaries: u64,
    /// Canary mismatches and failed page audits. The first one quarantines the engine.
    pub integrity_failures: u64,

    /// The time that the engine's thread was awake, and two parts of it.
    pub busy_time: Duration,
    pub scrub_time: Duration,
    pub canary_time: Duration,
}

/// What a router or an autoscaler needs, and a sum over the groups would hide.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The part of `kv_pool` that is in use, in whole pages.
    pub tokens: u64,
    /// The part of the fullest pool that is in use, from 0 to 1.
    pub fullest: f64,
}

/// What each tenant has in the engine, between two steps.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Census {
    /// Those that have anything, in no order.
    pub tenants: HashMap<Arc<str>, Holding>,
    /// Every page that has been freed has also been zeroed.
    pub is_scrubbed: bool,
}

/// One tenant's part of the gauges in [`Stats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holding {
    pub running: u64,
    pub waiting: u64,
    pub used_pages: u64,
    pub cached_pages: u64,
}
