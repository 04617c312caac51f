//! A tenant's requests and tokens a minute, at this worker.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use plimsoll_tenancy::keys::Terms;
use plimsoll_tenancy::rate::{Booking, Meter};

use super::lock;

const UNITS: [&str; 2] = ["requests", "tokens"];

/// OpenAI's, for each unit: the limit, what remains of it, and the time until all of it does.
pub const HEADERS: [[&str; 3]; 2] = [
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];

/// A meter for each unit.
#[derive(Clone, Default)]
pub struct Budget(Arc<Mutex<[Meter; 2]>>);

/// What a request has booked. Dropping it settles for what it has used: at first, nothing.
pub struct Booked {
    budget: Budget,
    bookings: [Option<Booking>; 2],
    used: [u64; 2],
}

/// The limit that a request is over, and the seconds until it would not be.
#[derive(Debug, PartialEq, Eq)]
pub struct OverLimit {
    pub unit: &'static str,
    pub limit: u64,
    pub wait: u64,
}

fn now() -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_secs()
}

impl Budget {
    /// Gives `work` those meters that have a limit, up to date.
    fn limited<T>(&self, terms: Terms, work: impl FnOnce([Option<&mut Meter>; 2]) -> T) -> T {
        let [requests, tokens] = &mut *lock(&self.0);
        let meters = [(requests, terms.requests_per_minute), (tokens, terms.tokens_per_minute)];
        work(meters.map(|(meter, limit)| {
            meter.advance(now());
            meter.set_limit(limit?.into());
            Some(meter)
        }))
    }

    /// Books one request and these tokens, or neither.
    pub fn book(&self, terms: Terms, tokens: u64) -> Result<Booked, OverLimit> {
        let bookings = self.limited(terms, |meters| {
            let waits = meters.iter().zip(UNITS).filter_map(|(meter, unit)| {
                meter.as_ref().map(|it| OverLimit { unit, limit: it.limit(), wait: it.wait() })
            });
            if let Some(longest) = waits.filter(|it| it.wait > 0).max_by_key(|it| it.wait) {
                return Err(longest);
            }
            let [of_requests, of_tokens] = meters;
            Ok([of_requests.map(|it| it.book(1)), of_tokens.map(|it| it.book(tokens))])
        })?;
        Ok(Booked { budget: self.clone(), bookings, used: [0; 2] })
    }

    /// Adds the [`HEADERS`] of each unit that has a limit.
    pub fn describe(&self, terms: Terms, headers: &mut HeaderMap) {
        self.limited(terms, |meters| {
            for (meter, names) in meters.into_iter().zip(HEADERS) {
                let Some(meter) = meter else { continue };
                let reset = HeaderValue::try_from(format!("{}s", meter.reset())).expect("digits");
                let values = [meter.limit().into(), meter.remaining().into(), reset];
                headers.extend(names.map(HeaderName::from_static).into_iter().zip(values));
            }
        });
    }
}

impl Booked {
    /// The request ran, and used these tokens.
    pub fn spend(mut self, tokens: u64) {
        self.used = [1, tokens];
    }
}

impl Drop for Booked {
    fn drop(&mut self) {
        for (unit, meter) in lock(&self.budget.0).iter_mut().enumerate() {
            if let Some(booking) = self.bookings[unit].take() {
                meter.advance(now());
                meter.settle(booking, self.used[unit]);
            }
        }
    }
}
