//! The audit log: versioned JSON Lines that say who was served, and when. No field can hold text
//! from a request.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::FileError;

/// The version of the records' format. Fields may be added without changing it.
const VERSION: u32 = 1;
/// The records that wait in memory while the log cannot be written.
const MAX_BACKLOG: usize = 16_384;

/// What both of a request's records say.
#[derive(Serialize)]
pub struct Subject<'a> {
    pub id: &'a str,
    pub tenant: &'a str,
    pub key_id: &'a str,
    pub fingerprint: &'a str,
    pub prompt_tokens: u64,
}

/// What only its last record says.
#[derive(Serialize)]
pub struct Ending<'a> {
    /// The `time` of its first record.
    pub admitted: &'a str,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    pub outcome: &'static str,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event<'a> {
    Admit(&'a Subject<'a>),
    End {
        #[serde(flatten)]
        subject: &'a Subject<'a>,
        #[serde(flatten)]
        ending: &'a Ending<'a>,
    },
    /// The log works again, after refusing requests or losing records.
    Gap {
        refused: u64,
        lost: u64,
    },
}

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

/// An open audit log.
pub struct AuditLog {
    /// Set for a regular file, which can be rotated.
    path: Option<PathBuf>,
    on_error: OnError,
    journal: Mutex<Journal<File>>,
}

impl AuditLog {
    /// Appends to a file, or to standard output if the path is `-`.
    pub fn open(path: &Path, on_error: OnError) -> Result<Self, FileError> {
        let is_stdout = path == Path::new("-");
        let stdout = || io::stdout().as_fd().try_clone_to_owned().map(File::from);
        let file = if is_stdout { stdout() } else { open_file(path) };
        let file = file.map_err(|error| FileError::new(&[path], error))?;
        let is_regular = !is_stdout && !path.starts_with("/dev") && path.is_file();
        let journal = Mutex::new(Journal::new(file));
        Ok(Self { path: is_regular.then(|| path.to_owned()), on_error, journal })
    }

    /// The file that [`AuditLog::maintain`] may have to create again.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Records an admission, and gives its time. After an error the request must not run.
    pub fn admit(&self, subject: &Subject) -> Result<String, Unwritable> {
        let time = now();
        self.journal().append(line(&time, &Event::Admit(subject)), self.on_error)?;
        Ok(time)
    }

    /// Records an end. If the log cannot be written, the record waits until it can.
    pub fn end(&self, subject: &Subject, ending: &Ending) {
        _ = self.journal().append(line(&now(), &Event::End { subject, ending }), OnError::Continue);
    }

    /// Whether the last write failed.
    pub fn is_failing(&self) -> bool {
        self.journal().failing
    }

    /// Whether requests are being refused.
    pub fn is_refusing(&self) -> bool {
        self.on_error == OnError::Refuse && self.is_failing()
    }

    /// Follows a rotation, retries after a failure and syncs to disk. Call it often.
    pub fn maintain(&self) {
        let mut journal = self.journal();
        if let Some(path) = &self.path {
            let identity = |facts: fs::Metadata| (facts.dev(), facts.ino());
            if fs::metadata(path).map(identity).ok() != journal.out.metadata().map(identity).ok() {
                match open_file(path) {
                    Ok(file) => (journal.out, journal.detached) = (file, false),
                    // The old file may be deleted, so writing to it no longer counts.
                    Err(error) => {
                        journal.detached = true;
                        journal.fail(&error);
                    }
                }
            }
        }
        journal.catch_up();
        let unsynced = self.path.is_some() && std::mem::take(&mut journal.unsynced);
        let file = unsynced.then(|| journal.out.try_clone());
        drop(journal);
        if let Some(Err(error)) = file.map(|file| file?.sync_data()) {
            self.journal().fail(&error);
        }
    }

    fn journal(&self) -> MutexGuard<'_, Journal<File>> {
        self.journal.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Opens for appending, and ends a line that a power failure left open.
fn open_file(path: &Path) -> io::Result<File> {
    let mut file = File::options().create(true).append(true).mode(0o640).open(path)?;
    let mut last = *b"\n";
    if let Some(at) = file.metadata()?.len().checked_sub(1) {
        File::open(path)?.read_exact_at(&mut last, at)?;
    }
    if last != *b"\n" {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

/// RFC 3339 in UTC, to the microsecond, so that times sort as text.
fn now() -> String {
    let mut time = String::new();
    _ = SystemTime.format_time(&mut Writer::new(&mut time));
    time
}

fn line(time: &str, event: &Event) -> Vec<u8> {
    #[derive(Serialize)]
    struct Record<'a> {
        v: u32,
        time: &'a str,
        #[serde(flatten)]
        event: &'a Event<'a>,
    }
    let mut line = serde_json::to_vec(&Record { v: VERSION, time, event }).expect("plain fields");
    line.push(b'\n');
    line
}

trait Output: Write {
    /// Takes back the last bytes written, if it can.
    fn retract(&mut self, bytes: u64) -> io::Result<()>;
}

impl Output for File {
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

/// Writes whole lines, in order.
struct Journal<O> {
    out: O,
    backlog: VecDeque<Vec<u8>>,
    /// The output ends in part of a line that could not be taken back.
    torn: bool,
    /// The output is no longer the file at the log's path.
    detached: bool,
    failing: bool,
    unsynced: bool,
    refused: u64,
    lost: u64,
}

impl<O: Output> Journal<O> {
    fn new(out: O) -> Self {
        let (torn, detached, failing, unsynced) = Default::default();
        Self {
            out,
            backlog: VecDeque::new(),
            torn,
            detached,
            failing,
            unsynced,
            refused: 0,
            lost: 0,
        }
    }

    fn append(&mut self, line: Vec<u8>, on_error: OnError) -> Result<(), Unwritable> {
        self.catch_up();
        if !self.failing && self.write(&line) {
            return Ok(());
        }
        match on_error {
            OnError::Refuse => {
                self.refused += 1;
                return Err(Unwritable);
            }
            OnError::Continue if self.backlog.len() < MAX_BACKLOG => self.backlog.push_back(line),
            OnError::Continue => self.lost += 1,
        }
        Ok(())
    }

    fn catch_up(&mut self) {
        if !self.failing || self.detached {
            return;
        }
        while let Some(line) = self.backlog.pop_front() {
            if !self.write(&line) {
                return self.backlog.push_front(line);
            }
        }
        let (refused, lost) = (self.refused, self.lost);
        if self.write(&line(&now(), &Event::Gap { refused, lost })) {
            tracing::info!(refused, lost, "the audit log works again");
            (self.failing, self.refused, self.lost) = (false, 0, 0);
        }
    }

    /// One system call for each line, so that a crash leaves no part of one.
    fn write(&mut self, line: &[u8]) -> bool {
        let line = [&b"\n"[..usize::from(self.torn)], line].concat();
        let mut done = 0;
        while done < line.len() {
            let error = match self.out.write(&line[done..]) {
                Ok(0) => io::ErrorKind::WriteZero.into(),
                Ok(count) => {
                    done += count;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            self.torn |= done > 0 && self.out.retract(done as u64).is_err();
            self.fail(&error);
            return false;
        }
        (self.torn, self.unsynced) = (false, true);
        true
    }

    fn fail(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.failing, true) {
            tracing::error!(%error, "the audit log cannot be written");
        }
    }
}

#[cfg(test)]
mod tests;
