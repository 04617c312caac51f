//! Each generating route's own fields.

use plimsoll_engine::step::MAX_TOP;
use plimsoll_text::{Shape, ToolFormat};
use serde_json::Value;

use super::fields::Field;
use super::options::Conventions;
use super::{Conversation, Dialect, Fields, Job, Model, Options, Prompt, tools};
use crate::api::error::ApiError;
use crate::api::limits;

const CHAT: Conventions =
    Conventions { temperature: None, max_temperature: 2.0, max_tokens: None, min_max_tokens: 1 };
const COMPLETION: Conventions = Conventions { max_tokens: Some(16), min_max_tokens: 0, ..CHAT };
const WORKERS_AI: Conventions =
    Conventions { temperature: Some(0.6), max_temperature: 5.0, max_tokens: Some(256), ..CHAT };

/// `/v1/completions`.
pub(in crate::api) fn completion(mut fields: Fields, model: &Model) -> Result<Job, ApiError> {
    let name = model.named(fields.take("model")?)?;
    let inputs = inputs(fields.require("prompt")?)?;
    let mut options = Options::read(&mut fields, model, &COMPLETION)?;
    options.echo = fields.take("echo")?.unwrap_or(false);
    options.logprobs = alternatives(&mut fields, "logprobs")?;
    let surround = fields.take("add_special_tokens")?.unwrap_or(true);
    let schema = tools::response_schema(&mut fields)?;
    if fields.take("best_of")?.is_some_and(|best_of: u32| best_of != options.n) {
        return Err(fields.invalid("best_of", "is not supported, unless it equals `n`"));
    }
    fields.finish()?;
    if inputs.len() * options.n as usize > limits::CHOICES {
        let complaint = format!("times `n` may make at most {} choices", limits::CHOICES);
        return Err(ApiError::invalid("prompt", complaint));
    }

    let prompts = inputs.into_iter().map(|input| input.encode(surround, model));
    let job = Job::plain(Dialect::Completion, name, prompts.collect::<Result<_, _>>()?, options);
    constrained(job, schema, model)?.checked(model.window)
}

/// `/v1/chat/completions`.
pub(in crate::api) fn chat(mut fields: Fields, model: &Model) -> Result<Job, ApiError> {
    let name = model.named(fields.take("model")?)?;
    let conversation = Conversation::read(&mut fields, model)?;
    let mut options = Options::read(&mut fields, model, &CHAT)?;
    options.logprobs = chat_logprobs(&mut fields)?;
    fields.finish()?;
    conversation.into_job(Dialect::Chat, name, options, "messages", model)
}

/// Workers AI's `run`, for the model that its path names.
pub(in crate::api) fn workers_ai(
    name: String,
    mut fields: Fields,
    model: &Model,
) -> Result<Job, ApiError> {
    let name = model.named(Some(name))?;
    model.named(fields.take("model")?)?;
    let mut options = Options::read(&mut fields, model, &WORKERS_AI)?;
    let chat_schema = model.text.reasons() || model.text.tool_format() == ToolFormat::Glm;
    if chat_schema {
        options.logprobs = chat_logprobs(&mut fields)?;
    } else if options.n > 1 || options.token_ids {
        let param = if options.n > 1 { "n" } else { "return_token_ids" };
        return Err(fields.invalid(param, "has no place in this reply; use /v1/chat/completions"));
    }
    let dialect = |structured| Dialect::WorkersAi { chat_schema, structured };

    let (conversation, input) = match fields.take::<String>("prompt")? {
        Some(_) if fields.has("messages") => {
            return Err(fields.invalid("prompt", "cannot be given together with `messages`"));
        }
        Some(prompt) if prompt.is_empty() => return Err(empty_prompt()),
        Some(prompt) if fields.take("raw")?.unwrap_or(false) => {
            let schema = tools::response_schema(&mut fields)?;
            fields.finish()?;
            let prompts = vec![Prompt::of_text(&prompt, true, model)?];
            let job = Job::plain(dialect(schema.is_some()), name, prompts, options);
            return constrained(job, schema, model)?.checked(model.window);
        }
        Some(prompt) => (Conversation::of_prompt(&prompt, &mut fields, model)?, "prompt"),
        None => (Conversation::read(&mut fields, model)?, "messages"),
    };
    fields.finish()?;
    let dialect = dialect(conversation.is_structured());
    conversation.into_job(dialect, name, options, input, model)
}

fn constrained(mut job: Job, schema: Option<Value>, model: &Model) -> Result<Job, ApiError> {
    if let Some(schema) = &schema {
        job.constrain(&Shape { answer: Some(schema), ..Shape::default() }, model)?;
    }
    Ok(job)
}

fn alternatives(fields: &mut Fields, name: &str) -> Result<Option<u8>, ApiError> {
    Ok(fields.within(name, 0..=MAX_TOP as u32)?.map(|count| count as u8))
}

fn chat_logprobs(fields: &mut Fields) -> Result<Option<u8>, ApiError> {
    let top = alternatives(fields, "top_logprobs")?.unwrap_or(0);
    match fields.take("logprobs")? {
        Some(true) => Ok(Some(top)),
        _ if top > 0 => Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
        _ => Ok(None),
    }
}

/// One of a completion's prompts.
enum Input {
    Text(String),
    Ids(Vec<u32>),
}

impl Input {
    fn from_json(value: Value) -> Option<Input> {
        match value {
            Value::String(text) => Some(Input::Text(text)),
            other => Vec::from_json(other).map(Input::Ids),
        }
    }

    fn encode(self, surround: bool, model: &Model) -> Result<Prompt, ApiError> {
        let prompt = match self {
            Input::Text(text) => Prompt::of_text(&text, surround, model)?,
            Input::Ids(ids) => Prompt::of_ids(ids),
        };
        if prompt.own.is_empty() { Err(empty_prompt()) } else { Ok(prompt) }
    }
}

fn inputs(prompt: Value) -> Result<Vec<Input>, ApiError> {
    let inputs = match prompt {
        Value::Array(several) if several.first().is_some_and(|first| !first.is_number()) => {
            several.into_iter().map(Input::from_json).collect()
        }
        single => Input::from_json(single).map(|input| vec![input]),
    };
    inputs.ok_or_else(|| {
        let complaint =
            "must be a string, a list of token ids (whole numbers from 0), or a list of those";
        ApiError::invalid("prompt", complaint)
    })
}

fn empty_prompt() -> ApiError {
    ApiError::invalid("prompt", "must not be empty")
}
