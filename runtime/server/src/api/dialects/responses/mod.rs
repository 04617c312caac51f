//! OpenAI's Responses API, without its storage: the server keeps no text.

mod input;
mod items;
mod toolset;
mod write;

use std::sync::Arc;

use axum::Router;
use serde_json::{Value, json};

use super::Read;
use crate::api::error::ApiError;
use crate::api::generating;
use crate::api::request::{
    Answer, Conventions, Conversation, Fields, Model, Options, Reasoning, Said, alternatives,
};
use crate::api::wire::Object;
use crate::state::State;

pub(super) fn routes() -> Router<Arc<State>> {
    Router::new().route("/v1/responses", generating(read))
}

pub(in crate::api) fn read(mut fields: Fields, model: &Model) -> Read {
    let name = model.named(fields.take("model")?)?;
    let stored = ["previous_response_id", "conversation", "prompt"];
    if let Some(param) = stored.into_iter().find(|name| fields.has(name)) {
        return Err(needs_storage(&fields, param));
    }
    let echo = echo(&fields);
    // No tool runs here, and a prompt that is too long is refused, whatever `truncation` allows.
    fields.pass_over(&["max_tool_calls", "truncation"]);

    let mut reasoning = Reasoning::default();
    if let Some(mut asked) = fields.object("reasoning")? {
        reasoning.effort(&mut asked, "effort", model)?;
        asked.pass_over(&["summary", "generate_summary", "context"]);
        asked.finish()?;
    }
    let mut answer = None;
    if let Some(mut text) = fields.object("text")? {
        let format = text.object("format")?;
        answer =
            format.map(|format| Answer::of_format(format, "text.format")).transpose()?.flatten();
        text.finish()?;
    }
    let mut toolset = toolset::Toolset::default();
    toolset.read(&mut fields)?;
    let messages = input::read(&mut fields, model.window, &mut toolset)?;
    let (tools, names) = toolset.offered(&mut fields)?;
    let said = Said { input: "input", messages, tools, answer, reasoning, is_open: false };
    let conversation = Conversation::new(said, &mut fields, model)?;

    fields.rename("max_output_tokens", "max_tokens")?;
    let mut options = Options::read(&mut fields, model, &Conventions::CHAT)?;
    if options.n() > 1 {
        return Err(fields.invalid("n", "has no place in this reply; use /v1/chat/completions"));
    }
    let top = alternatives(&mut fields, "top_logprobs")?.unwrap_or(0);
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    let wants_scores = included.iter().any(|it| it == "message.output_text.logprobs");
    options.logprobs = (wants_scores || top > 0).then_some(top);
    fields.finish()?;

    let sampling = &options.decoding(0).sampling;
    let echo = echo.with("temperature", sampling.temperature).with("top_p", sampling.top_p);
    let job = conversation.into_job(name, options, model)?;
    Ok((job, Box::new(write::Responses::new(echo, names))))
}

fn needs_storage(fields: &Fields, name: &str) -> ApiError {
    let param = fields.param(name);
    let message = format!(
        "`{param}` needs a stored response, but this server is stateless and keeps no text: set \
         `store` to false, and send the whole conversation in `input`"
    );
    ApiError::bad_request("unsupported_parameter", &param, message)
}

/// The fields of a request that its response repeats.
fn echo(fields: &Fields) -> Object {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", true.into()),
        ("reasoning", Value::Null),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", "auto".into()),
        ("tools", json!([])),
    ];
    let fixed = Object::new().with("store", false).with("truncation", "disabled");
    defaults.iter().fold(fixed.with("previous_response_id", ()), |echo, (name, default)| {
        echo.with(name, fields.peek(name).filter(|it| !it.is_null()).unwrap_or(default))
    })
}
