//! Lines on their way to a destination that may be stuck or full. Adding one never waits.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use plimsoll_tenancy::lines::{Lines, Output};

/// The bytes that may wait. Anyone can cause ordinary lines, so urgent ones have further room.
const ROOM: usize = 4 << 20;
const URGENT_ROOM: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Spool {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Vec<u8>>,
    /// Of those lines and the one being written.
    bytes: usize,
    dropped: u64,
    reported: u64,
}

impl Spool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops the line, and counts it, if there is no room.
    pub fn push(&self, line: &[u8], is_urgent: bool) {
        let mut state = self.state();
        if state.bytes + line.len() > ROOM + if is_urgent { URGENT_ROOM } else { 0 } {
            state.dropped += 1;
        } else {
            state.bytes += line.len();
            state.lines.push_back(line.into());
            self.changed.notify_all();
        }
    }

    /// The lines that found no room or could not be written.
    pub fn dropped(&self) -> u64 {
        self.state().dropped
    }

    pub fn is_empty(&self) -> bool {
        self.state().bytes == 0
    }

    /// Waits for a line and writes it. Once `out` has caught up, `report` hears of any dropped.
    pub fn write_next(&self, out: &mut Lines<impl Output>, report: impl FnOnce(u64)) {
        let waited = self.changed.wait_while(self.state(), |state| state.lines.is_empty());
        let line = waited.unwrap_or_else(PoisonError::into_inner).lines.pop_front();
        let line = line.unwrap_or_default();
        let is_written = out.write(&line).is_ok();

        let mut state = self.state();
        state.dropped += u64::from(!is_written);
        let unreported = state.dropped - state.reported;
        if is_written && state.lines.is_empty() && unreported > 0 {
            state.reported = state.dropped;
            drop(state);
            report(unreported);
            state = self.state();
        }
        state.bytes -= line.len();
        self.changed.notify_all();
    }

    /// Waits until every line has been dealt with, or for `time`.
    pub fn flush(&self, time: Duration) {
        drop(self.changed.wait_timeout_while(self.state(), time, |state| state.bytes > 0));
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};

    use super::*;

    /// Keeps each line's first byte, and refuses lines that start with `!`.
    struct Initials(Vec<u8>);

    impl Write for Initials {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            match line[0] {
                b'!' => Err(io::ErrorKind::StorageFull.into()),
                first => self.0.write(&[first]).map(|_| line.len()),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    impl Output for Initials {
        fn retract(&mut self, _: u64) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    #[test]
    fn a_flood_leaves_room_for_urgent_lines_and_every_dropped_line_is_reported() {
        let (spool, mut out) = (Spool::default(), Lines::new(Initials(Vec::new())));
        spool.push(&[b'!'; ROOM / 4], false);
        (0..17).for_each(|_| spool.push(&[b'i'; ROOM / 4], false));
        spool.push(b"error", true);
        let mut reports = Vec::new();
        while !spool.is_empty() {
            spool.write_next(&mut out, |count| reports.push(count));
        }
        assert_eq!((&out.out.0[..], &reports[..], spool.dropped()), (&b"iiie"[..], &[15][..], 15));
    }
}
