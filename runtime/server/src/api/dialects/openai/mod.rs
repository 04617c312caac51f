//! OpenAI's text and chat completions, with what vLLM and SGLang add to them.

mod write;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::Read;
use crate::api::error::ApiError;
use crate::api::generating;
use crate::api::request::{
    Answer, Conventions, Conversation, Fields, Inputs, Job, Model, Options, alternatives,
};
use crate::state::State;

pub(super) use write::{Completions, usage};

const TEXT: Conventions =
    Conventions { max_tokens: Some(16), min_max_tokens: 0, ..Conventions::CHAT };

pub(super) fn routes() -> Router<Arc<State>> {
    Router::new()
        .route("/v1/completions", generating(completion))
        .route("/v1/chat/completions", generating(chat))
}

pub(in crate::api) fn completion(mut fields: Fields, model: &Model) -> Read {
    let name = model.named(fields.take("model")?)?;
    let inputs = Inputs::read(fields.require("prompt")?, "prompt")?;
    let mut options = Options::read(&mut fields, model, &TEXT)?;
    options.echo = fields.take("echo")?.unwrap_or(false);
    options.logprobs = alternatives(&mut fields, "logprobs")?;
    read_reports(&mut fields, &mut options)?;
    let surround = fields.take("add_special_tokens")?.unwrap_or(true);
    let answer = Answer::read(&mut fields, None)?;
    if fields.take("best_of")?.is_some_and(|best_of: u32| best_of != options.n()) {
        return Err(fields.invalid("best_of", "is not supported, unless it equals `n`"));
    }
    fields.finish()?;
    let prompts = inputs.encode(options.n(), surround, model)?;
    let job = Job::raw(name, ("prompt", prompts), options, answer.as_ref(), model)?;
    Ok((job, Box::new(Completions::text())))
}

pub(in crate::api) fn chat(mut fields: Fields, model: &Model) -> Read {
    let name = model.named(fields.take("model")?)?;
    let conversation = Conversation::read(&mut fields, model)?;
    let mut options = Options::read(&mut fields, model, &Conventions::CHAT)?;
    read_chat_reports(&mut fields, &mut options)?;
    fields.finish()?;
    Ok((conversation.into_job(name, options, model)?, Box::new(Completions::chat())))
}

/// What a chat completion can report beside its text.
pub(super) fn read_chat_reports(
    fields: &mut Fields,
    options: &mut Options,
) -> Result<(), ApiError> {
    let top = alternatives(fields, "top_logprobs")?.unwrap_or(0);
    options.logprobs = match fields.take("logprobs")? {
        Some(true) => Some(top),
        _ if top > 0 => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
        _ => None,
    };
    read_reports(fields, options)
}

fn read_reports(fields: &mut Fields, options: &mut Options) -> Result<(), ApiError> {
    options.reports_abort = true;
    options.token_ids = fields.take("return_token_ids")?.unwrap_or(false);
    options.prompt_logprobs = alternatives(fields, "prompt_logprobs")?;
    if options.stream && options.prompt_logprobs.is_some() {
        return Err(fields.invalid("prompt_logprobs", "has no place in a stream"));
    }
    Ok(())
}

pub(super) fn error(error: &ApiError) -> (StatusCode, Value) {
    let ApiError { status, message, param, code, .. } = error;
    let kind = match status.as_u16() {
        401 => "authentication_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    (*status, json!({"error": {"message": message, "type": kind, "param": param, "code": code}}))
}
