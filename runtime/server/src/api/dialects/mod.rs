//! The APIs that clients speak. Each reads its own fields into a job, and writes its own objects.
//!
//! Keys, limits, redaction, the audit log, memory and padding lie outside them, on the one path
//! that every job takes.

mod anthropic;
mod openai;
mod responses;
mod sglang;
mod workers_ai;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use serde_json::Value;

use super::error::ApiError;
use super::request::Job;
use super::run::{Part, Usage};
use super::wire::{Events, Object, Reply};
use crate::state::State;

#[cfg(test)]
pub(super) use {
    anthropic::read as messages,
    openai::{chat, completion},
    responses::read as responses,
    sglang::read as generate,
};

/// A job, and the writer of its reply.
pub(super) type Task = (Job, Box<dyn Dialect>);

/// What reading a request gives.
pub(super) type Read = Result<Task, ApiError>;

/// A dialect's status and body for an error.
pub(super) type ErrorShape = fn(&ApiError) -> (StatusCode, Value);

/// Writes one reply. A whole one takes `whole` and `choice`. A stream takes `open`, a `part` for
/// each of the engine's events, and then `close`; or `fail`, at any point.
pub(super) trait Dialect: Send + Sync {
    /// `first` is all of the first choice. `None` makes the reply a bare list of its choices.
    fn whole(&self, reply: &Reply, first: &Part, used: Usage) -> Option<Object>;

    /// An item of the list of choices, if `whole` left a gap for one.
    fn choice(&self, _: &Reply, _index: usize, _: &Part) -> Object {
        Object::new()
    }

    fn open(&mut self, _: &Reply, _: &mut Events) {}

    fn part(&mut self, reply: &Reply, index: usize, part: Part, so_far: Usage, out: &mut Events);

    fn close(&mut self, reply: &Reply, used: Usage, out: &mut Events);

    /// What it writes must be small: there may be no memory left.
    fn fail(&mut self, reply: &Reply, error: &ApiError, out: &mut Events);

    fn keep_alive(&self, out: &mut Events) {
        out.keep_alive();
    }

    /// The field of an event that holds its padding.
    fn filler_field(&self) -> &'static str {
        "obfuscation"
    }

    /// What it keeps of the request and of the reply so far. The tenant is charged for that.
    fn held_bytes(&self) -> usize {
        0
    }

    /// The text that it may repeat of what it keeps: with this part of a choice, or else at the close.
    fn repeated_bytes(&self, _next: Option<(usize, &Part)>) -> usize {
        self.held_bytes()
    }
}

/// The routes that need a caller.
pub(super) fn routes() -> Router<Arc<State>> {
    let all =
        [openai::routes, responses::routes, anthropic::routes, sglang::routes, workers_ai::routes];
    all.into_iter().fold(Router::new(), |router, routes| router.merge(routes()))
}

pub(super) use sglang::open_routes;

/// The errors that clients of a path expect, whether or not it has a route. The dialects that are
/// not named here use OpenAI's.
pub(super) fn error_shape(path: &str) -> ErrorShape {
    anthropic::error_shape(path).or_else(|| workers_ai::error_shape(path)).unwrap_or(openai::error)
}
