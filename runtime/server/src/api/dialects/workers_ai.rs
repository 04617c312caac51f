//! Cloudflare's Workers AI: its own `run`, and OpenAI's routes under its prefix.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State as Shared};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Extension, Router};
use plimsoll_text::{Message, Role, ToolCall};
use serde_json::{Value, json};

use super::openai::{self, Completions};
use super::{Dialect, ErrorShape, Read, responses};
use crate::api::error::{ApiError, NO_SUCH_MODEL, OVER_WINDOW};
use crate::api::request::{Answer, Conventions, Conversation, Fields, Inputs, Job, Model, Options};
use crate::api::run::{Part, Piece, Usage};
use crate::api::wire::{Events, Object, Reply, as_json};
use crate::api::{generate, models};
use crate::state::{Caller, State};

const ACCOUNT: &str = "/client/v4/accounts/{account}/ai";

/// Cloudflare's defaults for GLM, for Qwen3 among the other reasoning models, and for the rest.
const GLM: Conventions =
    Conventions { temperature: Some(1.0), max_temperature: 5.0, ..Conventions::CHAT };
const REASONING: Conventions = Conventions { max_tokens: Some(2_000), ..CLASSIC };
const CLASSIC: Conventions = Conventions { temperature: Some(0.6), max_tokens: Some(256), ..GLM };

pub(super) fn routes() -> Router<Arc<State>> {
    let run = async |Shared(state): Shared<Arc<State>>,
                     Extension(caller): Extension<Caller>,
                     path: Result<Path<(String, String)>, PathRejection>,
                     request: Request| {
        let name = path.map(|Path((_account, name))| name).unwrap_or_default();
        generate(&state, &caller, request, move |fields, model| read(name, fields, model)).await
    };
    let openai = openai::routes().merge(responses::routes()).route("/v1/models", get(models::list));
    Router::new().nest(ACCOUNT, openai).route(&format!("{ACCOUNT}/run/{{*model}}"), post(run))
}

/// `name` is the model that the path names.
fn read(name: String, mut fields: Fields, model: &Model) -> Read {
    let name = model.named(Some(name))?;
    model.named(fields.take("model")?)?;
    let (conventions, is_newer) = match model.text.tool_format().name() {
        "glm" => (&GLM, true),
        _ if model.text.reasons() => (&REASONING, true),
        _ => (&CLASSIC, false),
    };
    let mut options = Options::read(&mut fields, model, conventions)?;
    if is_newer {
        openai::read_chat_reports(&mut fields, &mut options)?;
    } else if options.n() > 1 {
        return Err(fields.invalid("n", "has no place in this reply; use /v1/chat/completions"));
    }
    let dialect = |is_structured| {
        Box::new(WorkersAi { chat: is_newer.then(Completions::chat), is_structured, call: None })
    };

    let conversation = match fields.take::<String>("prompt")? {
        Some(_) if fields.has("messages") => {
            return Err(fields.invalid("prompt", "cannot be given together with `messages`"));
        }
        Some(prompt) if prompt.is_empty() => {
            return Err(fields.invalid("prompt", "must not be empty"));
        }
        Some(prompt) if fields.take("raw")?.unwrap_or(false) => {
            let answer = Answer::read(&mut fields, None)?;
            fields.finish()?;
            let prompts =
                Inputs::read(prompt.into(), "prompt")?.encode(options.n(), true, model)?;
            let job = Job::raw(name, ("prompt", prompts), options, answer.as_ref(), model)?;
            return Ok((job, dialect(answer.as_ref().and_then(Answer::schema).is_some())));
        }
        Some(prompt) => {
            let messages = vec![Message::new(Role::User, prompt)];
            Conversation::around("prompt", messages, &mut fields, model)?
        }
        None => Conversation::read(&mut fields, model)?,
    };
    fields.finish()?;
    let dialect = dialect(conversation.is_structured());
    Ok((conversation.into_job(name, options, model)?, dialect))
}

struct WorkersAi {
    /// For the models that Cloudflare answers for in OpenAI's chat schema.
    chat: Option<Completions>,
    /// The answer is JSON, and is returned as a value instead of as text.
    is_structured: bool,
    /// Its own events have arguments as an object, so a call waits here until it is whole.
    call: Option<ToolCall>,
}

impl Dialect for WorkersAi {
    fn whole(&self, reply: &Reply, first: &Part, used: Usage) -> Option<Object> {
        let result = match &self.chat {
            Some(chat) => chat.whole(reply, first, used)?,
            None => Object::new().with_object("usage", openai::usage(used)),
        };
        // JSON that was cut short stays text.
        let result = match as_json(&first.delta.content).filter(|_| self.is_structured) {
            Some(value) => result.with("response", value),
            None => result.with("response", &first.delta.content),
        };
        let result = result.with_list("tool_calls", first.delta.calls.iter().map(call));
        let whole = Object::new().with_object("result", result).with("success", true);
        Some(whole.with_list("errors", []).with_list("messages", []))
    }

    fn choice(&self, reply: &Reply, index: usize, part: &Part) -> Object {
        Completions::chat().choice(reply, index, part)
    }

    fn open(&mut self, reply: &Reply, out: &mut Events) {
        self.chat.iter_mut().for_each(|chat| chat.open(reply, out));
    }

    fn part(&mut self, reply: &Reply, index: usize, part: Part, so_far: Usage, out: &mut Events) {
        if let Some(chat) = &mut self.chat {
            return chat.part(reply, index, part, so_far, out);
        }
        let mut whole = Vec::new();
        for piece in part.pieces() {
            match (piece, &mut self.call) {
                (Piece::Arguments(more), Some(call)) => call.arguments.push_str(more),
                (Piece::Call(next), call) => whole.extend(call.replace(next.clone())),
                _ => {}
            }
        }
        whole.extend(self.call.take_if(|_| part.end.is_some()));
        let text = |event: Object| event.with("response", &part.delta.content);
        if !whole.is_empty() {
            let calls = whole.iter().map(call);
            out.send(None, Object::new(), |event| text(event).with_list("tool_calls", calls));
        } else if !part.delta.content.is_empty() {
            out.send(None, Object::new(), text);
        }
    }

    fn close(&mut self, reply: &Reply, used: Usage, out: &mut Events) {
        match &self.chat {
            Some(chat) => chat.send_usage(reply, used, out),
            None => {
                let last = Object::new().with_object("usage", openai::usage(used));
                out.send_fixed(None, &last.with("response", "").end());
            }
        }
        out.done();
    }

    fn fail(&mut self, _: &Reply, failure: &ApiError, out: &mut Events) {
        out.send_fixed(None, &error(failure).1.to_string());
        out.done();
    }

    fn filler_field(&self) -> &'static str {
        "p"
    }

    fn held_bytes(&self) -> usize {
        self.call.as_ref().map_or(0, |call| call.name.capacity() + call.arguments.capacity())
    }
}

fn call(call: &ToolCall) -> Object {
    Object::new().with("name", &call.name).with_arguments("arguments", &call.arguments)
}

/// Under the account, only OpenAI's routes keep their own errors.
pub(super) fn error_shape(path: &str) -> Option<ErrorShape> {
    let mut below = path.strip_prefix("/client/v4/")?.split('/');
    (below.nth(3) != Some("v1")).then_some(error)
}

fn error(error: &ApiError) -> (StatusCode, Value) {
    let (status, code) = match (error.code, error.status.as_u16()) {
        (NO_SUCH_MODEL, _) => (StatusCode::BAD_REQUEST, 5007),
        (OVER_WINDOW, _) => (StatusCode::PAYLOAD_TOO_LARGE, 5021),
        (_, 401) => (error.status, 10000),
        (_, 404 | 405) => (error.status, 7000),
        (_, 413) => (error.status, 3006),
        (_, 429 | 503) => (error.status, 3040),
        (_, 500..) => (error.status, 3043),
        _ => (error.status, 5004),
    };
    let errors = json!([{"code": code, "message": error.message}]);
    (status, json!({"success": false, "errors": errors, "messages": [], "result": null}))
}
