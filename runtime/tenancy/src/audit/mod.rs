//! The audit log: versioned JSON Lines that say who was served, and when. No field can hold text
//! from a request.
//!
//! Callers only queue records (`queue`). One thread writes them (`writer`) to a destination that
//! may fill, hang or be taken away (`destination`), so no caller ever waits for it without a limit.

mod destination;
mod queue;
mod record;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::FileError;
pub use destination::Opened;
use queue::{Queue, Waiter};
pub use record::{Author, Ending, Note, Serving, Subject};
use record::{Event, line, now};
use writer::Writer;

/// How long a write may take before the log counts as failing, and how long a stop waits for it.
const PATIENCE: Duration = Duration::from_secs(2);

/// What becomes of new requests while the log cannot be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnError {
    Refuse,
    Continue,
}

/// A request was refused for want of its record.
#[derive(Debug, thiserror::Error)]
#[error("the audit log cannot be written")]
pub struct Unwritable;

/// An audit log that is being written.
pub struct AuditLog {
    queue: Arc<Queue>,
    on_error: OnError,
}

/// A request that has its first record. If it is dropped, its second says `cancelled`.
pub struct Entry {
    queue: Arc<Queue>,
    subject: Box<Subject>,
    /// The time of the first record; `None` once there is a second.
    admitted: Option<String>,
}

/// Says when a record has been written.
pub struct Receipt(oneshot::Receiver<()>);

impl AuditLog {
    /// Opens a file for appending, or standard output if the path is `-`. It starts no thread.
    pub fn open(path: &Path) -> Result<Opened, FileError> {
        Opened::new(path).map_err(|error| FileError::new(&[path], error))
    }

    /// Starts the threads that write and sync, which run until [`AuditLog::close`].
    pub fn start(opened: Opened, on_error: OnError, author: Author) -> io::Result<Self> {
        let queue = Arc::<Queue>::default();
        let (writer, to_sync) = (Writer::new(opened, queue.clone(), author), queue.clone());
        let named = || thread::Builder::new().name("plimsoll-audit".into());
        named().spawn(move || writer.run())?;
        named().spawn(move || writer::keep_synced(&to_sync))?;
        Ok(Self { queue, on_error })
    }

    /// Records an admission. After an error the request must not run. If the wait is dropped, the
    /// request has both its records or neither.
    pub async fn admit(&self, subject: Subject) -> Result<Entry, Unwritable> {
        let (subject, time) = (Box::new(subject), now());
        let line = line(&time, &Event::Admit(&subject));
        if self.on_error == OnError::Continue {
            self.queue.push(line, Waiter::Nobody);
            return Ok(Entry { queue: self.queue.clone(), subject, admitted: Some(time) });
        }
        let (reply, entry) = oneshot::channel();
        self.queue.push(line, Waiter::Admission { subject, time, reply });
        let outcome = timeout(PATIENCE, entry).await.inspect_err(|_| self.queue.state().hang());
        outcome.ok().and_then(Result::ok).ok_or_else(|| {
            self.queue.state().gap.refused += 1;
            Unwritable
        })
    }

    /// Records something of the process itself. Nobody waits for it.
    pub fn note(&self, note: &Note) {
        self.queue.push(line(&now(), note), Waiter::Nobody);
    }

    /// Whether records are not reaching the destination.
    pub fn is_failing(&self) -> bool {
        self.queue.state().is_failing
    }

    /// Whether requests are being refused.
    pub fn is_refusing(&self) -> bool {
        self.on_error == OnError::Refuse && self.is_failing()
    }

    /// Whether they will be until a restart.
    pub fn needs_restart(&self) -> bool {
        self.is_refusing() && self.queue.state().is_shut_out
    }

    /// Writes what it can in a limited time, and logs what it could not.
    pub fn close(&self) {
        let state = self.queue.close();
        let (lost, refused) = (state.gap.lost + state.unwritten(), state.gap.refused);
        if lost > 0 {
            tracing::error!(lost, refused, "audit records were lost: they could not be written");
        } else if state.is_failing {
            tracing::warn!(refused, "the audit log was still failing when the server stopped");
        }
    }
}

impl Entry {
    /// Records the end. If the log cannot be written, the record waits until it can.
    pub fn end(mut self, ending: &Ending) -> Receipt {
        let (reply, written) = oneshot::channel();
        self.record(ending, Waiter::End(reply));
        Receipt(written)
    }

    fn record(&mut self, ending: &Ending, waiter: Waiter) {
        if let Some(admitted) = &self.admitted.take() {
            let end = Event::End { subject: &self.subject, admitted, ending };
            self.queue.push(line(&now(), &end), waiter);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let ending = Ending { outcome: "cancelled", ..Ending::default() };
        self.record(&ending, Waiter::Nobody);
    }
}

impl Receipt {
    /// Waits for that, but not for a log that is failing.
    pub async fn written(self) {
        _ = timeout(PATIENCE, self.0).await;
    }
}
