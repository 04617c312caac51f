//! One request's audit records, metrics and log line. It is given counts, never text.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plimsoll_engine::{Ended, Finish};
use plimsoll_tenancy::audit::{Ending, Entry, Receipt, Subject, Unwritable};

use crate::accounts::{Booked, Open};
use crate::metrics::Metrics;
use crate::state::{Caller, State};

/// How a request ended. One that its client left has no outcome, and is recorded as cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stop,
    Length,
    /// The engine did not admit it.
    Rejected,
    Failed,
    Cancelled,
}

impl Outcome {
    fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A request between its two records. Dropping it writes the second.
pub struct Recorder {
    caller: Caller,
    metrics: Arc<Metrics>,
    audit: Option<Entry>,
    prompt_tokens: u64,
    cached_tokens: u64,
    completion_tokens: u64,
    /// When each choice last gained a token.
    latest: Vec<Option<Instant>>,
    outcome: Option<Outcome>,
    admitted: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
    cache_seconds: u64,
    hold: Option<Duration>,
    tripped: Vec<&'static str>,
    booked: Option<Booked>,
    _open: Open,
}

impl Recorder {
    pub(crate) async fn admit(
        state: &State,
        caller: &Caller,
        prompt_tokens: u64,
        booked: Booked,
    ) -> Result<Self, Unwritable> {
        let subject = || Subject {
            id: caller.request_id.to_string(),
            tenant: caller.tenant.name.to_string(),
            key_id: caller.key_id.to_string(),
            fingerprint: state.fingerprint.clone(),
            prompt_tokens,
            model: Some(state.model_names[0].clone()),
            role: state.split.role(),
            client_request_id: caller.trace.client_request_id.clone(),
            traceparent: caller.trace.traceparent.clone(),
        };
        let (open, admitted) = (caller.account.clone().open(), Instant::now());
        let audit = match &state.guards.audit {
            Some(log) => Some(log.admit(subject()).await?),
            None => None,
        };
        Ok(Self {
            audit,
            caller: caller.clone(),
            metrics: state.metrics.clone(),
            prompt_tokens,
            cached_tokens: 0,
            completion_tokens: 0,
            latest: Vec::new(),
            outcome: None,
            admitted,
            started: None,
            first_token: None,
            cache_seconds: state.cache_seconds(),
            hold: None,
            tripped: Vec::new(),
            booked: Some(booked),
            _open: open,
        })
    }

    /// Takes the counts that the client is told. The engine may have run on past a stop string.
    pub fn usage(&mut self, cached_tokens: usize, completion_tokens: usize) {
        self.cached_tokens = cached_tokens as u64;
        self.completion_tokens = completion_tokens as u64;
    }

    /// It is a gateway's prefill, whose pages will wait this long for a decode worker.
    pub fn held(&mut self, time: Duration) {
        self.hold = Some(time);
    }

    /// The kinds of identifier that its replies held, and its prompts did not.
    pub fn tripped(&mut self, kinds: Vec<&'static str>) {
        self.tripped = kinds;
    }

    /// One of its sequences has left the queue.
    pub fn started(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    /// Counts a generated token. It does no I/O, so the engine's thread may call it.
    pub fn token(&mut self, choice: usize) {
        let now = Instant::now();
        self.first_token.get_or_insert(now);
        if self.latest.len() <= choice {
            self.latest.resize(choice + 1, None);
        }
        let (timing, since) = match self.latest[choice].replace(now) {
            Some(previous) => (&self.metrics.inter_token, previous),
            None => (&self.metrics.first_token, self.caller.arrived),
        };
        timing.observe(now - since);
        self.completion_tokens += 1;
    }

    /// Takes the times of a sequence that has ended. It does no I/O either.
    pub fn ended(&mut self, ended: &Ended) {
        self.metrics.queue_time.observe(ended.queue_time.as_secs_f64());
        if ended.reply_tokens > 0 || ended.outcome == Ok(Finish::Length) {
            self.metrics.prefill_time.observe(ended.prefill_time.as_secs_f64());
            self.metrics.decode_time.observe(ended.decode_time.as_secs_f64());
        }
    }

    /// The receipt is for the last audit record, if there is an audit log.
    pub fn finish(mut self, outcome: Outcome) -> Option<Receipt> {
        self.outcome = Some(outcome);
        self.end_entry()
    }

    fn outcome(&self) -> &'static str {
        self.outcome.unwrap_or(Outcome::Cancelled).name()
    }

    fn end_entry(&mut self) -> Option<Receipt> {
        self.audit.take().map(|entry| entry.end(&self.ending()))
    }

    fn ending(&self) -> Ending {
        let (arrived, now) = (self.caller.arrived, Instant::now());
        let ms = |time: Duration| time.as_millis() as u64;
        Ending {
            cached_tokens: self.cached_tokens,
            completion_tokens: self.completion_tokens,
            outcome: self.outcome(),
            queue_ms: Some(ms(self.started.unwrap_or(now) - self.admitted)),
            first_token_ms: self.first_token.map(|at| ms(at - arrived)),
            total_ms: Some(ms(now - arrived)),
            cache_seconds: Some(self.cache_seconds),
            tripped: self.tripped.clone(),
            hold_seconds: self.hold.map(|time| time.as_secs_f64().ceil() as u64),
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let Self { prompt_tokens, cached_tokens, completion_tokens, .. } = *self;
        let ending @ Ending { outcome, queue_ms, first_token_ms, total_ms, .. } = self.ending();
        self.end_entry();
        self.caller.account.totals().add(prompt_tokens, &ending);
        // One that never started costs nothing.
        if let Some(booked) = self.booked.take().filter(|_| self.started.is_some()) {
            booked.spend(prompt_tokens + completion_tokens);
        }
        for &kind in &ending.tripped {
            self.metrics.trips.get_or_create(&[("kind", kind)]).inc();
            tracing::warn!(
                request_id = &*self.caller.request_id,
                tenant = &*self.caller.tenant.name,
                kind,
                "a reply holds an identifier that its prompt does not"
            );
        }

        let elapsed = self.caller.arrived.elapsed();
        self.metrics.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        if matches!(self.outcome, Some(Outcome::Stop | Outcome::Length)) {
            self.metrics.successes.get_or_create(&[("finished_reason", outcome)]).inc();
            self.metrics.latency.observe(elapsed.as_secs_f64());
            self.metrics.prompt_tokens.observe(prompt_tokens as f64);
            self.metrics.generation_tokens.observe(completion_tokens as f64);
        }
        tracing::info!(
            request_id = &*self.caller.request_id,
            tenant = &*self.caller.tenant.name,
            outcome,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            ms = total_ms,
            queue_ms,
            first_token_ms,
            client_request_id = self.caller.trace.client_request_id,
            traceparent = self.caller.trace.traceparent,
            "request ended"
        );
    }
}
