//! Writing whole lines to a destination that may fill up.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// The wait before another try at a full pipe that was set not to block.
const PAUSE: Duration = Duration::from_millis(10);

/// Where lines go.
pub trait Output: Write {
    /// Takes back the last bytes written, if it can.
    fn retract(&mut self, bytes: u64) -> io::Result<()>;
}

impl Output for Arc<File> {
    fn retract(&mut self, bytes: u64) -> io::Result<()> {
        let end = self.stream_position()?;
        // Another process may have appended since.
        if end != self.metadata()?.len() || end < bytes {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.set_len(end - bytes)?;
        self.seek(io::SeekFrom::End(0)).map(drop)
    }
}

/// An output on which a failed write never damages the next line.
pub struct Lines<O> {
    pub out: O,
    /// It ends in part of a line that could not be taken back.
    torn: bool,
}

impl<O: Output> Lines<O> {
    pub fn new(out: O) -> Self {
        Self { out, torn: false }
    }

    /// One system call for each line, so that a crash leaves no part of one. It blocks for as long
    /// as the destination does.
    pub fn write(&mut self, line: &[u8]) -> io::Result<()> {
        let line = [&b"\n"[..usize::from(self.torn)], line].concat();
        let mut done = 0;
        let error = loop {
            if done == line.len() {
                self.torn = false;
                return Ok(());
            }
            match self.out.write(&line[done..]) {
                Ok(0) => break io::ErrorKind::WriteZero.into(),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(PAUSE),
                Err(error) => break error,
            }
        };
        self.torn |= done > 0 && self.out.retract(done as u64).is_err();
        Err(error)
    }
}
