//! Anthropic's Messages API.

mod blocks;
mod write;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use plimsoll_text::Role;
use serde_json::{Value, json};

use super::{ErrorShape, Read};
use crate::api::error::ApiError;
use crate::api::request::{
    Answer, Conventions, Conversation, Fields, Model, Offer, Options, Reasoning, Said, Tools,
    messages, tools,
};
use crate::api::{answering, generating};
use crate::state::State;

const PATH: &str = "/v1/messages";

const CONVENTIONS: Conventions = Conventions { min_max_tokens: 0, ..Conventions::CHAT };

/// Where and how a request is run and billed, which cannot change its answer.
const HINTS: [&str; 8] = [
    "anthropic_version",
    "billing_policy",
    "diagnostics",
    "inference_geo",
    "server_timeout_minutes",
    "speed",
    "user_profile_id",
    "workspace_id",
];

pub(super) fn routes() -> Router<Arc<State>> {
    Router::new()
        .route(PATH, generating(read))
        .route(&format!("{PATH}/count_tokens"), answering(count_tokens))
}

pub(in crate::api) fn read(mut fields: Fields, model: &Model) -> Read {
    let (name, conversation, mut options) = request(&mut fields, model)?;
    fields.finish()?;
    // Clients must give a limit, and agents give a huge one. As at Anthropic, the window lowers it.
    let decoding = &mut options.decodings[0];
    let limit = decoding.asked_tokens.take_if(|asked| *asked > 0);
    decoding.default_tokens = limit.unwrap_or(decoding.default_tokens);
    Ok((conversation.into_job(name, options, model)?, Box::new(write::Messages::default())))
}

/// It takes whatever a message would, so that a client can count the request that it is to send.
fn count_tokens(mut fields: Fields, model: &Model) -> Result<String, ApiError> {
    let (_, conversation, _) = request(&mut fields, model)?;
    fields.finish()?;
    Ok(json!({"input_tokens": conversation.encode(model)?.0.ids.len()}).to_string())
}

fn request(
    fields: &mut Fields,
    model: &Model,
) -> Result<(String, Conversation, Options), ApiError> {
    let name = model.named(fields.take("model")?)?;
    fields.pass_over(&HINTS);
    check_context_edits(fields)?;
    let messages = blocks::read(fields)?;

    let mut reasoning = Reasoning::default();
    reasoning.thinking(fields)?;
    let mut format = fields.object("output_format")?.map(|format| (format, "output_format"));
    if let Some(mut config) = fields.object("output_config")? {
        reasoning.effort(&mut config, "effort", model)?;
        format = config.object("format")?.map(|format| (format, "output_config.format")).or(format);
        config.finish()?;
    }
    let answer = format.map(|(format, param)| Answer::of_format(format, param)).transpose()?;
    let is_open =
        messages.last().is_some_and(|it| it.role == Role::Assistant && it.calls.is_empty());
    let tools = read_tools(fields)?;
    let said =
        Said { input: "messages", messages, tools, answer: answer.flatten(), reasoning, is_open };
    let conversation = Conversation::new(said, fields, model)?;

    fields.rename("stop_sequences", "stop")?;
    let options = Options::read(fields, model, &CONVENTIONS)?;
    if options.n() > 1 {
        return Err(fields.invalid("n", "has no place in this reply; use /v1/chat/completions"));
    }
    Ok((name, conversation, options))
}

/// Agents ask for all thinking to be kept, which is no edit.
fn check_context_edits(fields: &mut Fields) -> Result<(), ApiError> {
    let Some(mut context) = fields.object("context_management")? else { return Ok(()) };
    let edits: Vec<Value> = context.take("edits")?.unwrap_or_default();
    if edits.iter().any(|edit| edit["keep"] != "all" && edit["keep"]["type"] != "all") {
        return Err(context.invalid("edits", "are not supported: this server never edits a prompt"));
    }
    context.finish()
}

fn read_tools(fields: &mut Fields) -> Result<Tools, ApiError> {
    let tool = |mut tool: Fields| {
        if let Some(kind) = tool.take::<String>("type")?.filter(|kind| kind != "custom") {
            let complaint = format!("is `{kind}`, but this server has no tools of its own");
            return Err(tool.invalid("type", complaint));
        }
        tool.rename("input_schema", "parameters")?;
        let examples: Vec<Value> = tool.take("input_examples")?.unwrap_or_default();
        let mut tool = tools::flat(tool.require("name")?, tool)?;
        if !examples.is_empty() {
            tool.definition["function"]["examples"] = examples.into();
        }
        Ok(tool)
    };
    let tools = messages::each("tools", fields.take("tools")?.unwrap_or_default(), tool)?;
    let Some(mut choice) = fields.object("tool_choice")? else {
        return Tools::new(tools, Some(Offer { required: false, parallel: true, only: None }));
    };
    let parallel = !choice.take("disable_parallel_tool_use")?.unwrap_or(false);
    let offer = match choice.require::<String>("type")?.as_str() {
        "none" => None,
        kind @ ("auto" | "any") => Some(Offer { required: kind == "any", parallel, only: None }),
        "tool" => Some(Offer::one_call_to(choice.require("name")?)),
        _ => return Err(choice.invalid("type", "must be auto, any, tool or none")),
    };
    choice.finish()?;
    Tools::new(tools, offer)
}

pub(super) fn error_shape(path: &str) -> Option<ErrorShape> {
    path.starts_with(PATH).then_some(error)
}

fn error(error: &ApiError) -> (StatusCode, Value) {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Agents read both figures out of this sentence, to decide how much to compact.
    let message = match error.overflow {
        Some((tokens, window)) => format!("prompt is too long: {tokens} tokens > {window} maximum"),
        None => error.message.clone(),
    };
    (error.status, json!({"type": "error", "error": {"type": kind, "message": message}}))
}
