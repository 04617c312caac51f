//! The records' format.

use serde::Serialize;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::keys::Changes;
use crate::sandbox::Enforced;

/// Fields may be added without changing it.
const VERSION: u32 = 1;

/// Who writes. Every record ends with this, and with its number among that process's records.
#[derive(Serialize)]
pub struct Author {
    /// The same after a restart.
    pub worker: String,
    /// This process's alone, and so its pool's.
    pub run: String,
}

/// What both of a request's records say.
#[derive(Default, Serialize)]
pub struct Subject {
    pub id: String,
    pub tenant: String,
    pub key_id: String,
    pub fingerprint: String,
    pub prompt_tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
}

/// What only its last record says.
#[derive(Default, Serialize)]
pub struct Ending {
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    pub outcome: &'static str,
    /// From its first record until it started, or else ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_ms: Option<u64>,
    /// From its arrival.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_token_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_ms: Option<u64>,
    /// How long its pages may stay in the prefix cache, once nothing uses them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_seconds: Option<u64>,
    /// Only for a gateway's prefill: how long its pages wait for a decode worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_seconds: Option<u64>,
    /// The kinds of identifier that a reply held, and its prompt did not.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tripped: Vec<&'static str>,
}

/// A record of the process itself. None has an `id`, an `outcome` or a `fingerprint` of its own, by
/// which queries pick out the records of requests.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Note<'a> {
    Start {
        serving: Serving<'a>,
    },
    Stop,
    Keys(&'a Changes),
    KeysRefused,
    Canary {
        passed: u64,
    },
    StampFailure {
        failures: u64,
    },
    Quarantine {
        reason: &'a str,
    },
    Health {
        status: &'a str,
    },
    /// None of this tenant's pages is left, and those that were freed have been zeroed.
    Cleared {
        tenant: &'a str,
    },
}

/// What a process serves, and how.
#[derive(Serialize)]
pub struct Serving<'a> {
    pub model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    pub version: &'a str,
    pub fingerprint: &'a str,
    pub weights_digest: &'a str,
    pub cache_seconds: u64,
    pub sandbox: &'a Enforced,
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

/// A record that lacks only its author and its number.
pub(super) fn line(time: &str, event: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Record<'a, E> {
        v: u32,
        time: &'a str,
        #[serde(flatten)]
        event: &'a E,
    }
    let mut line = serde_json::to_vec(&Record { v: VERSION, time, event }).expect("plain fields");
    line.push(b'\n');
    line
}

/// Completes a [`line`]. Only the writer can number it, since a queued record may be withdrawn.
pub(super) fn signed(line: &[u8], author: &Author, seq: u64) -> Vec<u8> {
    #[derive(Serialize)]
    struct Signature<'a> {
        #[serde(flatten)]
        author: &'a Author,
        seq: u64,
    }
    let signature = serde_json::to_vec(&Signature { author, seq }).expect("plain fields");
    [&line[..line.len() - b"}\n".len()], b",", &signature[b"{".len()..], b"\n"].concat()
}
