//! The log, on standard error. One thread writes it, so that nothing else waits for its reader.

mod spool;

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;
use std::{panic, thread};

use plimsoll_tenancy::lines::Lines;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use spool::Spool;

/// How long the last lines may take to leave.
const FAREWELL: Duration = Duration::from_secs(2);

static SPOOL: LazyLock<Spool> = LazyLock::new(Spool::default);

/// How each line is written.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Text on a terminal, and JSON anywhere else
    Auto,
    Text,
    Json,
}

/// Starts the log with no thread: its lines wait for [`begin_writing`]. Only this project's crates
/// may write to it, since others log what they are given.
pub fn collect(level: LevelFilter, format: Format) {
    let writer = Spooled { is_urgent: false };
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let is_json = format == Format::Json || format == Format::Auto && !io::stderr().is_terminal();
    let lines = if is_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    let ours = Targets::new().with_target("plimsoll", level);
    _ = tracing_subscriber::registry().with(lines).with(ours).try_init();
}

/// Starts the thread, once.
pub fn begin_writing() {
    static BEGUN: Once = Once::new();
    BEGUN.call_once(|| {
        // Its own descriptor, so that a write which hangs does not hold the standard lock.
        let Ok(stderr) = io::stderr().as_fd().try_clone_to_owned() else { return };
        let mut out = Lines::new(Arc::new(File::from(stderr)));
        let report = |lines| tracing::warn!(lines, "log lines were dropped: it was stuck or full");
        _ = thread::Builder::new().name("plimsoll-log".into()).spawn(move || {
            loop {
                SPOOL.write_next(&mut out, report);
            }
        });
    });
}

/// Adds a line for people, whatever the log's level and format.
pub fn say(line: &str) {
    SPOOL.push(format!("{line}\n").as_bytes(), true);
}

/// The lines that will never be written.
pub fn dropped() -> u64 {
    SPOOL.dropped()
}

/// Gives the lines that wait a limited time to leave when it is dropped, be that in a panic.
pub struct Farewell;

impl Drop for Farewell {
    fn drop(&mut self) {
        if !SPOOL.is_empty() {
            begin_writing();
            SPOOL.flush(FAREWELL);
        }
    }
}

/// The formatter gives it each line in one write.
struct Spooled {
    is_urgent: bool,
}

impl MakeWriter<'_> for Spooled {
    type Writer = Spooled;

    fn make_writer(&self) -> Spooled {
        Spooled { ..*self }
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Spooled {
        Spooled { is_urgent: *event.level() <= Level::WARN }
    }
}

impl Write for Spooled {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        SPOOL.push(line, self.is_urgent);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From now on a panic logs its place, and its message only if that is a constant: a formatted
/// one can quote a prompt.
pub fn hide_panic_messages() {
    panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string);
        let reason = panic.payload().downcast_ref::<&str>().copied();
        tracing::error!(place, reason, "a thread panicked");
    }));
}
