//! Carries a run's choices to the client, whole or streamed, in whatever dialect writes them.

mod events;
pub(super) mod logprobs;
mod object;
mod stream;
mod whole;

use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use plimsoll_text::Tokenizer;

use super::dialects::Task;
use super::error::ApiError;
use super::request::Job;
use super::run::{Part, Run, Score};
use crate::room::{Claim, Turn};
use crate::state::{Caller, State};

pub(super) use events::Events;
pub(super) use object::{Object, SPOILT, as_json};

/// The text of a token and its log-probability, with room to spare.
pub(super) const ENTRY_BYTES: usize = 128;
/// How many times over a piece of a reply is in memory while it is written.
const COPIES: usize = 4;

/// What every piece of one response has in common.
pub(super) struct Reply {
    pub job: Job,
    _job_claim: Arc<Claim>,
    pub state: Arc<State>,
    tenant: Arc<str>,
    pub request_id: Arc<str>,
    pub arrived: Instant,
    /// In seconds since 1970.
    pub created: u64,
}

pub(super) async fn respond(
    state: &Arc<State>,
    caller: &Caller,
    (job, dialect): Task,
    claim: Arc<Claim>,
    run: Run,
) -> Result<Response, ApiError> {
    let reply = Reply {
        job,
        _job_claim: claim,
        state: state.clone(),
        tenant: caller.tenant.name.clone(),
        request_id: caller.request_id.clone(),
        arrived: caller.arrived,
        created: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()),
    };
    match reply.job.options.stream {
        true => stream::respond(reply, dialect, run).await,
        false => whole::respond(reply, dialect, run).await,
    }
}

impl Reply {
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.state.text.tokenizer
    }

    /// An id for one of a choice's calls or blocks. It is within the 40 characters that OpenAI
    /// allows, so that a conversation can move there.
    pub fn item_id(&self, prefix: &str, choice: usize, item: usize) -> String {
        let digest = blake3::hash(format!("{} {choice} {item}", self.request_id).as_bytes());
        format!("{prefix}_{}", &digest.to_hex()[..24])
    }

    /// About what this part of a choice takes as text.
    fn text_bytes(&self, index: usize, part: &Part) -> usize {
        let options = &self.job.options;
        let entries = Score::entries(&part.scores)
            + Score::entries(&part.prompt_scores)
            + part.echo.as_ref().map_or(0, |prompt| prompt.ids.len())
            + part.delta.calls.len();
        let prompt = self.job.prompts[self.job.place(index)].ids.len();
        let ids =
            part.token_ids.len() + if options.token_ids && !options.stream { prompt } else { 0 };
        part.delta.size() + ENTRY_BYTES * entries + size_of::<u64>() * ids
    }

    /// Waits for a turn to write this much text.
    async fn turn(&self, bytes: usize) -> Turn {
        self.state.room.workspace.turn(&self.tenant, COPIES * bytes).await
    }
}

pub(super) fn json_response(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}
