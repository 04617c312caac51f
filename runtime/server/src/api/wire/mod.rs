//! Writes a run's choices as a response, whole or streamed.

mod logprobs;
mod object;
mod openai;
mod stream;
mod whole;
mod workers_ai;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;
use super::request::Job;
use super::run::{Part, Run};
use crate::room::{Claim, Turn};
use crate::state::{Caller, State};

/// The text of a token and its log-probability, with room to spare.
const ENTRY_BYTES: usize = 128;
/// How many times over a piece of a reply is in memory while it is written.
const COPIES: usize = 4;

/// What every piece of one response has in common.
struct Reply {
    job: Job,
    _job_claim: Arc<Claim>,
    state: Arc<State>,
    tenant: Arc<str>,
    request_id: Arc<str>,
    created: u64,
}

pub(super) async fn respond(
    state: &Arc<State>,
    caller: &Caller,
    job: Job,
    claim: Arc<Claim>,
    run: Run,
) -> Result<Response, ApiError> {
    let reply = Reply {
        job,
        _job_claim: claim,
        state: state.clone(),
        tenant: caller.tenant.name.clone(),
        request_id: caller.request_id.clone(),
        created: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()),
    };
    match reply.job.options.stream {
        true => stream::respond(reply, run).await,
        false => whole::respond(reply, run).await,
    }
}

impl Reply {
    /// Waits for a turn to write this part of a choice.
    async fn turn(&self, index: usize, part: &Part) -> Turn {
        let (options, delta) = (&self.job.options, &part.delta);
        let calls: usize = delta.calls.iter().map(|call| ENTRY_BYTES + call.arguments.len()).sum();
        let entries = part.scores.len() * options.logprobs.map_or(0, |top| usize::from(top) + 1);
        let echoed = part.echo.as_ref().map_or(0, |prompt| prompt.ids.len());
        let prompt = self.job.prompts[index / options.n as usize].ids.len();
        let ids =
            part.token_ids.len() + if options.token_ids && !options.stream { prompt } else { 0 };
        let text = delta.content.len() + delta.reasoning.len() + calls;
        let bytes = text + ENTRY_BYTES * (entries + echoed) + size_of::<u64>() * ids;
        self.state.room.workspace.turn(&self.tenant, COPIES * bytes).await
    }
}

pub(super) fn json_response(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}
