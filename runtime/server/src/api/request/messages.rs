//! A chat request's `messages`.
//!
//! Clients send back what they were given, with whatever their SDK added, so a message's unknown
//! fields are passed over. Those that carry content are refused.

use plimsoll_text::{Message, PastCall, Role};
use serde_json::{Map, Value};

use super::Fields;
use crate::api::body::JsonBudget;
use crate::api::error::ApiError;

pub(super) fn read(fields: &mut Fields, window: usize) -> Result<Vec<Message>, ApiError> {
    let list: Vec<Value> = fields.require("messages")?;
    if list.is_empty() {
        return Err(fields.invalid("messages", "must hold at least one message"));
    }
    // Calls' arguments are JSON inside strings, which the body's own limits did not see.
    let mut budget = JsonBudget::new(window);
    each("messages", list, |fields| message(fields, &mut budget))
}

/// Reads each object of the list at `path`.
pub(super) fn each<T>(
    path: &str,
    list: Vec<Value>,
    mut read: impl FnMut(Fields) -> Result<T, ApiError>,
) -> Result<Vec<T>, ApiError> {
    let item = |(index, value)| read(Fields::at(format!("{path}[{index}]"), value)?);
    list.into_iter().enumerate().map(item).collect()
}

fn message(mut fields: Fields, budget: &mut JsonBudget) -> Result<Message, ApiError> {
    let role = Role::named(&fields.require::<String>("role")?).ok_or_else(|| {
        fields.invalid("role", "must be system, developer, user, assistant or tool")
    })?;
    if let Some(name) = ["function_call", "audio"].into_iter().find(|name| fields.has(name)) {
        return Err(fields.invalid(name, "is not supported"));
    }
    let calls: Vec<Value> = fields.take("tool_calls")?.unwrap_or_default();
    if role != Role::Assistant && !calls.is_empty() {
        return Err(fields.invalid("tool_calls", "belongs only in an assistant's message"));
    }

    let content = match role {
        Role::Assistant if !fields.has("content") => fields.take("refusal")?.unwrap_or_default(),
        _ => content(&mut fields)?,
    };
    Ok(Message {
        role,
        content,
        name: fields.take("name")?,
        reasoning: fields.take("reasoning_content")?.or(fields.take("reasoning")?),
        calls: each(&fields.param("tool_calls"), calls, |fields| call(fields, budget))?,
        call_id: fields.take("tool_call_id")?,
    })
}

fn content(fields: &mut Fields) -> Result<String, ApiError> {
    let part = |mut part: Fields| match part.require::<String>("type")?.as_str() {
        kind @ ("text" | "refusal") => part.require::<String>(kind),
        other => Err(part.invalid("type", format!("is `{other}`, but this model reads only text"))),
    };
    match fields.require("content")? {
        Value::String(text) => Ok(text),
        Value::Array(parts) => Ok(each(&fields.param("content"), parts, part)?.join("\n")),
        _ => Err(fields.invalid("content", "must be a string or a list of parts")),
    }
}

/// OpenAI nests a call's name and arguments under `function`; Workers AI does not.
fn call(mut fields: Fields, budget: &mut JsonBudget) -> Result<PastCall, ApiError> {
    let id = fields.take("id")?;
    let mut function = fields.object("function")?.unwrap_or(fields);
    let arguments = match function.take("arguments")? {
        Some(Value::String(text)) if text.trim().is_empty() => None,
        Some(Value::String(text)) => {
            Some(budget.parse(text.as_bytes()).map_err(|why| function.invalid("arguments", why))?)
        }
        other => other,
    };
    let arguments = arguments.unwrap_or_else(|| Map::new().into());
    if !arguments.is_object() {
        return Err(function.invalid("arguments", "must be a JSON object"));
    }
    Ok(PastCall { id, name: function.require("name")?, arguments })
}
