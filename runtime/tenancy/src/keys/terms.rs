//! What a tenant may use over time, and until when a key works.

use std::num::NonZeroU8;

use jiff::Timestamp;

const MAX_WEIGHT: u8 = 100;

/// A tenant's limits at one worker. `None` sets none, or for the weight, one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub tokens_per_minute: Option<u32>,
    pub requests_per_minute: Option<u32>,
    pub weight: Option<NonZeroU8>,
}

impl Terms {
    /// The lower of each pair.
    pub(super) fn within(self, other: Terms) -> Terms {
        fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Terms {
            tokens_per_minute: lower(self.tokens_per_minute, other.tokens_per_minute),
            requests_per_minute: lower(self.requests_per_minute, other.requests_per_minute),
            weight: lower(self.weight, other.weight),
        }
    }
}

pub(super) fn parse_weight(value: &str) -> Result<NonZeroU8, String> {
    (value.parse().ok().filter(|weight: &NonZeroU8| weight.get() <= MAX_WEIGHT))
        .ok_or_else(|| format!("`weight=` must be a whole number from 1 to {MAX_WEIGHT}"))
}

/// A time with no zone could be hours off, so it is refused.
pub(super) fn parse_expiry(value: &str) -> Result<Timestamp, &'static str> {
    value.parse().or_else(|_| format!("{value}T00:00Z").parse()).or(Err(
        "`expires=` must be a date, as 2027-01-31, or a time and its zone, as 2027-01-31T18:00Z",
    ))
}
