//! The records' format.

use serde::Serialize;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// Fields may be added without changing it.
const VERSION: u32 = 1;

/// What both of a request's records say.
#[derive(Serialize)]
pub struct Subject {
    pub id: String,
    pub tenant: String,
    pub key_id: String,
    pub fingerprint: String,
    pub prompt_tokens: u64,
}

/// What only its last record says.
#[derive(Serialize)]
pub struct Ending {
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    pub outcome: &'static str,
}

/// What the log lacks, since the last such record.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub(super) struct Gap {
    /// Requests that were not served, for want of a record.
    pub refused: u64,
    /// Records that were never written.
    pub lost: u64,
    /// Records that were written to a file which was then deleted, cut or overwritten.
    pub removed: u64,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum Event<'a> {
    Admit(&'a Subject),
    End {
        #[serde(flatten)]
        subject: &'a Subject,
        /// The `time` of its first record.
        admitted: &'a str,
        #[serde(flatten)]
        ending: &'a Ending,
    },
    Gap(Gap),
}

/// RFC 3339 in UTC, to the microsecond, so that times sort as text.
pub(super) fn now() -> String {
    let mut time = String::new();
    _ = SystemTime.format_time(&mut Writer::new(&mut time));
    time
}

pub(super) fn line(time: &str, event: &Event) -> Vec<u8> {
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
