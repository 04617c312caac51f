//! The threads that write and sync. Only they ever wait for the destination.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::Entry;
use super::destination::Destination;
use super::queue::{Queue, Record, Waiter, unawaited};
use super::record::{Author, Event, Gap, line, now, signed};

/// How often an idle log looks at its file, and a failing one tries again.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
const SYNC_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Writer<D> {
    pub destination: D,
    queue: Arc<Queue>,
    author: Author,
    written: u64,
}

impl<D: Destination> Writer<D> {
    pub fn new(destination: D, queue: Arc<Queue>, author: Author) -> Self {
        Self { destination, queue, author, written: 0 }
    }

    pub fn run(mut self) {
        while !self.queue.wait(LOOK_INTERVAL).is_closing {
            self.turn();
        }
        self.turn();
        if self.queue.state().is_failing && self.destination.settle_for_the_moved_file() {
            tracing::warn!("the last audit records go to the file that was moved away");
            self.turn();
        }
        sync(&self.queue);
        self.queue.closed();
    }

    /// Writes all that it can.
    pub fn turn(&mut self) {
        let outcome = self.catch_up();
        let is_shut_out = outcome.as_ref().is_err_and(|error| self.destination.is_final(error));
        let mut state = self.queue.state();
        state.busy_since = None;
        if let Err(error) = outcome {
            state.fail(error);
        }
        if !std::mem::replace(&mut state.is_shut_out, is_shut_out) && is_shut_out {
            tracing::error!(
                "the audit log's folder was replaced, and the sandbox allows only the old one: \
                 restart the server"
            );
        }
    }

    fn catch_up(&mut self) -> io::Result<()> {
        loop {
            self.queue.state().busy_since = Some(Instant::now());
            // After each record as well as before it, so that none goes unseen into a dead file.
            let (removed, followed) = self.destination.follow();
            if removed > 0 {
                tracing::warn!(
                    removed,
                    "the audit log was deleted, cut or overwritten; its records are lost, unless \
                     it was copied"
                );
                self.queue.state().gap.removed += removed;
            }
            followed?;
            let mut state = self.queue.state();
            let Some(record) = state.records.pop_front() else { break };
            state.is_in_hand = record.is_owed();
            drop(state);
            self.deliver(record)?;
        }
        self.close_gap()
    }

    fn deliver(&mut self, record: Record) -> io::Result<()> {
        if matches!(&record.waiter, Waiter::Admission { reply, .. } if reply.is_closed()) {
            return Ok(());
        }
        let outcome = self.write(&record.line);
        let mut state = self.queue.state();
        state.is_in_hand = false;
        if let Err(error) = &outcome {
            state.fail(error);
            unawaited(record).into_iter().for_each(|record| state.records.push_front(record));
            return outcome;
        }
        drop(state);
        match record.waiter {
            Waiter::Nobody => {}
            Waiter::End(reply) => _ = reply.send(()),
            Waiter::Admission { subject, time, reply } => {
                _ = reply.send(Entry { queue: self.queue.clone(), subject, admitted: Some(time) });
            }
        }
        Ok(())
    }

    fn close_gap(&mut self) -> io::Result<()> {
        let state = self.queue.state();
        let gap @ Gap { refused, lost, removed } = state.gap;
        if !state.is_failing && gap == Gap::default() {
            return Ok(());
        }
        drop(state);
        self.write(&line(&now(), &Event::Gap(gap)))?;
        let mut state = self.queue.state();
        state.gap.refused -= refused;
        state.gap.lost -= lost;
        state.gap.removed -= removed;
        state.busy_since = None;
        if std::mem::take(&mut state.is_failing) {
            tracing::info!(refused, lost, "the audit log works again");
        }
        Ok(())
    }

    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        self.destination.write(&signed(line, &self.author, self.written + 1))?;
        self.written += 1;
        self.queue.state().unsynced = self.destination.file();
        Ok(())
    }
}

/// Apart from the writer, because a sync can take seconds on a healthy disk.
pub(super) fn keep_synced(queue: &Queue) {
    while !queue.state().is_closing {
        sync(queue);
        thread::sleep(SYNC_INTERVAL);
    }
}

fn sync(queue: &Queue) {
    let file = queue.state().unsynced.take();
    if let Some(Err(error)) = file.map(|file| file.sync_data()) {
        queue.state().fail(error);
    }
}
