//! What passes between callers and the writing thread. Its lock is never held across I/O.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::PATIENCE;
use super::record::{Gap, Subject};

/// The records that may wait in memory.
pub(super) const MAX_BACKLOG: usize = 16_384;

pub(super) struct Record {
    pub line: Vec<u8>,
    pub waiter: Waiter,
}

/// Who waits for a record. Dropping this tells them that the log is failing.
pub(super) enum Waiter {
    Nobody,
    /// A request that runs only if its record is written. Otherwise the record is withdrawn.
    Admission {
        subject: Box<Subject>,
        time: String,
        reply: oneshot::Sender<super::Entry>,
    },
    End(oneshot::Sender<()>),
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub records: VecDeque<Record>,
    /// The writer has taken a record of a request that ran, and not yet written it.
    pub is_in_hand: bool,
    /// When the writer began what it is doing; `None` while it waits for records.
    pub busy_since: Option<Instant>,
    pub unsynced: Option<Arc<File>>,
    pub gap: Gap,
    pub is_failing: bool,
    /// The sandbox will never let the file be made again.
    pub is_shut_out: bool,
    pub is_closing: bool,
    pub is_closed: bool,
}

impl Record {
    /// Whether its request ran, or is to run, whatever becomes of it.
    pub fn is_owed(&self) -> bool {
        !matches!(self.waiter, Waiter::Admission { .. })
    }
}

impl Queue {
    /// A writer that hangs cannot say so, so whoever looks next does.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.busy_since.is_some_and(|since| since.elapsed() > PATIENCE) {
            state.hang();
        }
        state
    }

    pub fn push(&self, line: Vec<u8>, waiter: Waiter) {
        let (mut state, record) = (self.state(), Record { line, waiter });
        let is_full = state.records.len() >= MAX_BACKLOG;
        if !is_full && !state.is_failing {
            state.records.push_back(record);
            return self.changed.notify_all();
        }
        state.fail("it does not keep up");
        if !is_full {
            state.records.extend(unawaited(record));
        } else if record.is_owed() {
            if state.gap.lost == 0 {
                tracing::error!("audit records are being lost: {MAX_BACKLOG} wait already");
            }
            state.gap.lost += 1;
        }
    }

    /// Waits for a record or for the close, at most `time`. Records do not hurry a failing log.
    pub fn wait(&self, time: Duration) -> MutexGuard<'_, State> {
        self.wait_until(time, |state| {
            state.is_closing || !(state.is_failing || state.records.is_empty())
        })
    }

    /// Asks the writer to finish, and waits a limited time for it.
    pub fn close(&self) -> MutexGuard<'_, State> {
        self.state().is_closing = true;
        self.changed.notify_all();
        self.wait_until(PATIENCE, |state| state.is_closed)
    }

    pub fn closed(&self) {
        self.state().is_closed = true;
        self.changed.notify_all();
    }

    fn wait_until(&self, time: Duration, done: fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.state(), time, |state| !done(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl State {
    /// From now until a `gap` record has been written, nobody waits for the log.
    pub fn fail(&mut self, error: impl Display) {
        if !std::mem::replace(&mut self.is_failing, true) {
            tracing::error!(%error, "the audit log cannot be written");
            self.records = self.records.drain(..).filter_map(unawaited).collect();
        }
    }

    pub fn hang(&mut self) {
        self.fail(format_args!("a record has waited for over {PATIENCE:?}"));
    }

    pub fn unwritten(&self) -> u64 {
        let queued = self.records.iter().filter(|record| record.is_owed());
        queued.count() as u64 + u64::from(self.is_in_hand)
    }
}

/// Lets a record's waiter go, and gives the record if it must still be written.
pub(super) fn unawaited(record: Record) -> Option<Record> {
    record.is_owed().then_some(Record { line: record.line, waiter: Waiter::Nobody })
}
