//! What a tenant has been served since the start.

use plimsoll_tenancy::audit::Ending;
use serde::Serialize;

/// Requests count when they end.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Totals {
    /// Those that ended well. The tokens are theirs alone.
    pub served: u64,
    pub rejected: u64,
    pub failed: u64,
    pub cancelled: u64,
    /// Those over a limit a minute, which have no audit record.
    pub rate_limited: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    pub queue_ms: u64,
    /// Those that tripped the wire.
    pub tripped: u64,
}

impl Totals {
    pub fn add(&mut self, prompt_tokens: u64, ending: &Ending) {
        self.queue_ms += ending.queue_ms.unwrap_or(0);
        self.tripped += u64::from(!ending.tripped.is_empty());
        match ending.outcome {
            "rejected" => self.rejected += 1,
            "failed" => self.failed += 1,
            "cancelled" => self.cancelled += 1,
            _ => {
                self.served += 1;
                self.prompt_tokens += prompt_tokens;
                self.cached_tokens += ending.cached_tokens;
                self.completion_tokens += ending.completion_tokens;
            }
        }
    }
}
