//! A record, as far as the questions need it. Events and fields that are not known are skipped.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Deserialize;

/// The first release's records have no `run`, `worker` or `seq`.
#[derive(Deserialize)]
pub(super) struct Fields<'a> {
    pub v: u64,
    pub time: Timestamp,
    pub seq: Option<u64>,
    #[serde(borrow)]
    event: Cow<'a, str>,
    #[serde(borrow, default)]
    pub run: Cow<'a, str>,
    #[serde(borrow, default)]
    pub worker: Cow<'a, str>,
    #[serde(borrow, default)]
    fingerprint: Cow<'a, str>,
    #[serde(borrow, default)]
    id: Cow<'a, str>,
    #[serde(borrow, default)]
    tenant: Cow<'a, str>,
    #[serde(borrow, default)]
    outcome: Cow<'a, str>,
    #[serde(borrow, default)]
    status: Cow<'a, str>,
    admitted: Option<Timestamp>,
    prompt_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    cache_seconds: Option<u64>,
    hold_seconds: Option<u64>,
    serving: Option<Serving>,
    #[serde(default)]
    keys: Vec<Key>,
    #[serde(default)]
    lost: u64,
    #[serde(default)]
    removed: u64,
}

#[derive(Deserialize)]
struct Serving {
    fingerprint: String,
    cache_seconds: u64,
}

#[derive(Deserialize)]
pub(super) struct Key {
    pub tenant: String,
}

pub(super) enum Event<'a> {
    Admit {
        id: &'a str,
        tenant: &'a str,
    },
    End(End<'a>),
    Cleared {
        tenant: &'a str,
    },
    Keys(&'a [Key]),
    Stop,
    /// From here the engine may free no page.
    Stuck,
    /// Records that no `seq` shows to be missing.
    Lost(u64),
    Other,
}

pub(super) struct End<'a> {
    pub id: &'a str,
    pub tenant: &'a str,
    pub admitted: Timestamp,
    /// Whether its reply was whole, and so told the client these counts.
    pub is_whole: bool,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    /// Only a gateway's prefill has this. Its client is answered by a decode worker.
    pub hold_seconds: Option<u64>,
}

impl End<'_> {
    /// Whether its client was given any of a reply.
    pub fn is_answered(&self) -> bool {
        self.hold_seconds.is_none() && (self.is_whole || self.completion_tokens > 0)
    }
}

impl Fields<'_> {
    /// `None` if it lacks a field that its event has.
    pub fn event(&self) -> Option<Event<'_>> {
        let [id, tenant, outcome] = [&self.id, &self.tenant, &self.outcome]
            .map(|text| Some(&**text).filter(|text| !text.is_empty()));
        Some(match &*self.event {
            "admit" => Event::Admit { id: id?, tenant: tenant? },
            "end" => Event::End(End {
                id: id?,
                tenant: tenant?,
                admitted: self.admitted?,
                is_whole: matches!(outcome?, "stop" | "length"),
                prompt_tokens: self.prompt_tokens?,
                cached_tokens: self.cached_tokens?,
                completion_tokens: self.completion_tokens?,
                hold_seconds: self.hold_seconds,
            }),
            "cleared" => Event::Cleared { tenant: tenant? },
            "keys" => Event::Keys(&self.keys),
            "stop" => Event::Stop,
            "quarantine" => Event::Stuck,
            "health" if self.status != "ready" => Event::Stuck,
            "gap" if self.seq.is_some() => Event::Lost(self.lost),
            "gap" => Event::Lost(self.lost.saturating_add(self.removed)),
            _ => Event::Other,
        })
    }

    /// Empty if the record does not say.
    pub fn fingerprint(&self) -> &str {
        self.serving.as_ref().map_or(&self.fingerprint, |serving| &serving.fingerprint)
    }

    /// The longest that a request's pages ought to outlast it, as far as this record says.
    pub fn lifetime(&self) -> Option<u64> {
        let cache = self.serving.as_ref().map(|it| it.cache_seconds).or(self.cache_seconds)?;
        Some(cache.saturating_add(self.hold_seconds.unwrap_or(0)))
    }
}
