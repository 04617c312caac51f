//! The log, on standard error.

use std::io::{self, IsTerminal};
use std::panic;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How each line is written.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Text on a terminal, and JSON anywhere else
    Auto,
    Text,
    Json,
}

/// Starts the log. Only this project's crates may write to it: others log what they are given.
pub fn start(level: LevelFilter, format: Format) {
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    // A closed standard error must not become a panic.
    let lines = lines.log_internal_errors(false);
    let is_json = format == Format::Json || format == Format::Auto && !io::stderr().is_terminal();
    let lines = if is_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    let ours = Targets::new().with_target("plimsoll", level);
    _ = tracing_subscriber::registry().with(lines).with(ours).try_init();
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
