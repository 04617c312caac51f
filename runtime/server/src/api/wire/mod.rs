//! Writes a run's choices as a response, whole or streamed.

mod logprobs;
mod object;
mod openai;
mod stream;
mod workers_ai;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::header;
use axum::response::{IntoResponse, Response};
use plimsoll_text::Text;

use super::error::ApiError;
use super::request::{Dialect, Job};
use super::run::{Part, Run, Usage};
use crate::state::{Caller, State};
use object::Object;

/// What every piece of one response has in common.
struct Reply {
    job: Job,
    text: Arc<Text>,
    request_id: Arc<str>,
    fingerprint: String,
    created: u64,
}

pub(super) async fn respond(
    state: &State,
    caller: &Caller,
    job: Job,
    mut run: Run,
) -> Result<Response, ApiError> {
    let reply = Reply {
        job,
        text: state.text.clone(),
        request_id: caller.request_id.clone(),
        fingerprint: state.fingerprint.clone(),
        created: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()),
    };
    if reply.job.options.stream {
        return stream::respond(reply, run).await;
    }
    let mut outcome = Ok(());
    while !run.is_finished() {
        run.ready().await;
        outcome = std::iter::from_fn(|| run.advance()).try_for_each(|applied| applied.map(drop));
    }
    run.recorded().await;
    outcome?;

    let parts: Vec<Part> = (0..run.choice_count()).map(|index| run.take(index)).collect();
    let options = &reply.job.options;
    let (is_large, usage) = (options.logprobs.is_some() || options.echo, run.usage);
    let handoff = run.offer.take().map(crate::split::params);
    let write = move || whole(&reply, &parts, usage).with_some("kv_transfer_params", handoff).end();
    let body = match is_large {
        true => tokio::task::spawn_blocking(write).await,
        false => Ok(write()),
    };
    body.map(json_response).map_err(|_| ApiError::internal("the reply could not be written"))
}

fn whole(reply: &Reply, parts: &[Part], usage: Usage) -> Object {
    match reply.job.dialect {
        Dialect::Completion | Dialect::Chat => openai::whole(reply, parts, usage),
        Dialect::WorkersAi { chat_schema, structured } => {
            let result = if chat_schema {
                openai::whole(reply, parts, usage)
            } else {
                workers_ai::bare(usage)
            };
            workers_ai::whole(result, &parts[0], structured)
        }
    }
}

pub(super) fn json_response(body: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}
