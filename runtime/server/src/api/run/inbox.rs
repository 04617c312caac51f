//! Carries events from the engine's thread to a request's task.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_engine::{Event, Rejection, Sink};
use plimsoll_tenancy::audit::Receipt;
use tokio::sync::Notify;

use super::Usage;
use super::watch::Watch;
use crate::api::limits;
use crate::room::{Claim, Shortage};
use crate::state::{Outcome, Recorder};

/// The events that gather before a task that is in no hurry is woken.
const BATCH: usize = 256;

/// How soon the task needs each event. Waking it takes a core from the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    /// At once, and only as fast as the client reads, so the backlog is limited.
    Streamed,
    /// At once, because a token may end the reply.
    EveryToken,
    /// When a sequence starts or ends.
    Batched,
}

pub(super) struct Inbox {
    shared: Arc<Shared>,
    receipt: Option<Receipt>,
    /// It is here so that a reply whose client leaves is judged too.
    pub watch: Option<Watch>,
}

struct Shared {
    pace: Pace,
    mail: Mutex<Mail>,
    arrived: Notify,
    /// The engine holds the job's sequences for as long as it holds this, even once cancelled.
    _job_claim: Arc<Claim>,
}

struct Mail {
    events: VecDeque<(usize, Event)>,
    /// It is here so that tokens are timed as they are made, not when the task wakes. `None` once
    /// the request is over.
    recorder: Option<Recorder>,
    rejection: Option<Rejection>,
    /// Covers `events`, and the room for this many more that the task has in hand.
    claim: Claim,
    in_hand: usize,
    shortage: Option<Shortage>,
}

impl Mail {
    fn account(&mut self) {
        let bytes = (self.events.capacity() + self.in_hand) * size_of::<(usize, Event)>();
        self.shortage = self.shortage.or(self.claim.cover(bytes).err());
    }
}

impl Shared {
    fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn deliver(&self, index: usize, event: Event) -> bool {
        let mut mail = self.mail();
        let is_edge = matches!(event, Event::Started | Event::Ended(_));
        let behind = self.pace == Pace::Streamed && mail.events.len() >= limits::UNREAD_TOKENS;
        let Some(recorder) = &mut mail.recorder else { return false };
        match &event {
            Event::Token(_) => recorder.token(index),
            Event::Ended(ended) => recorder.ended(ended),
            Event::Started => recorder.started(),
            Event::Scored(_) => {}
        }
        // Refused events are still kept, so that a reply never has a gap. Few follow a refusal.
        mail.events.push_back((index, event));
        let wake = is_edge || self.pace != Pace::Batched || mail.events.len() >= BATCH;
        mail.account();
        let is_covered = mail.shortage.is_none();
        drop(mail);
        if wake {
            self.arrived.notify_one();
        }
        is_covered && !behind
    }
}

/// The engine's end.
struct Slot(Arc<Shared>);

impl Sink for Slot {
    fn send(&mut self, index: usize, event: Event) -> bool {
        self.0.deliver(index, event)
    }

    fn rejected(&mut self, rejection: Rejection) {
        self.0.mail().rejection = Some(rejection);
    }
}

impl Inbox {
    pub fn new(recorder: Recorder, pace: Pace, claim: Claim, job_claim: Arc<Claim>) -> Inbox {
        let (events, recorder) = (VecDeque::new(), Some(recorder));
        let mail = Mutex::new(Mail {
            events,
            recorder,
            rejection: None,
            claim,
            in_hand: 0,
            shortage: None,
        });
        let shared = Shared { pace, mail, arrived: Notify::new(), _job_claim: job_claim };
        Inbox { shared: Arc::new(shared), receipt: None, watch: None }
    }

    pub fn sink(&self) -> impl Sink + 'static {
        Slot(self.shared.clone())
    }

    /// Adds to the request's record, unless it is over.
    pub fn record(&self, note: impl FnOnce(&mut Recorder)) {
        self.shared.mail().recorder.as_mut().map(note);
    }

    /// Why the engine turned the request away after all, if it did.
    pub fn rejection(&self) -> Option<Rejection> {
        self.shared.mail().rejection.take()
    }

    /// Why it refused an event, unless that was because the reader fell behind.
    pub fn shortage(&self) -> Option<Shortage> {
        self.shared.mail().shortage
    }

    /// Waits for events, and swaps them into `empty`.
    pub async fn receive(&self, empty: &mut VecDeque<(usize, Event)>) {
        empty.shrink_to(BATCH);
        while empty.is_empty() {
            self.shared.arrived.notified().await;
            let mut mail = self.shared.mail();
            std::mem::swap(&mut mail.events, empty);
            mail.in_hand = empty.capacity();
            mail.account();
        }
    }

    /// So that the request's end is recorded without holding the engine's lock.
    fn take_recorder(&mut self) -> Option<Recorder> {
        let mut recorder = self.shared.mail().recorder.take()?;
        recorder.tripped(self.watch.take().map(Watch::finish).unwrap_or_default());
        Some(recorder)
    }

    /// Records that end.
    pub fn finish(&mut self, outcome: Outcome, usage: Usage) {
        if let Some(mut recorder) = self.take_recorder() {
            recorder.usage(usage.cached, usage.completion);
            self.receipt = recorder.finish(outcome);
        }
    }

    /// Waits until that end is in the audit log, unless the log is failing.
    pub async fn recorded(&mut self) {
        if let Some(receipt) = self.receipt.take() {
            receipt.written().await;
        }
    }
}

impl Drop for Inbox {
    /// An unfinished recorder records a cancellation: here, and not on the engine's thread.
    fn drop(&mut self) {
        drop(self.take_recorder());
    }
}
