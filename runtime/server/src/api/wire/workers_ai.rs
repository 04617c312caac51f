//! Workers AI's own objects.

use plimsoll_text::ToolCall;
use serde_json::value::RawValue;

use super::object::Object;
use super::openai;
use crate::api::run::{Part, Usage};

/// A result that holds only the usage.
pub(super) fn bare(usage: Usage) -> Object {
    Object::new().with_object("usage", openai::usage(usage))
}

/// Adds the answer to `result`, and wraps it. JSON that was cut short stays text.
pub(super) fn whole(result: Object, part: &Part, structured: bool) -> Object {
    let content = &part.delta.content;
    let result = match as_json(content).filter(|_| structured) {
        Some(value) => result.with("response", value),
        None => result.with("response", content),
    };
    Object::new()
        .with_object("result", result.with_list("tool_calls", part.delta.calls.iter().map(call)))
        .with("success", true)
        .with_list("errors", [])
        .with_list("messages", [])
}

/// One event of a stream.
pub(super) fn event(part: &Part) -> Object {
    let event = Object::new().with("response", &part.delta.content);
    if part.delta.calls.is_empty() {
        return event;
    }
    // An event is one line, and JSON holds line breaks only between its tokens.
    let on_one_line = |found: &ToolCall| {
        call(&ToolCall {
            name: found.name.clone(),
            arguments: found.arguments.replace(['\n', '\r'], " "),
        })
    };
    event.with_list("tool_calls", part.delta.calls.iter().map(on_one_line))
}

fn call(call: &ToolCall) -> Object {
    Object::new().with("name", &call.name).with("arguments", as_json(&call.arguments))
}

fn as_json(text: &str) -> Option<&RawValue> {
    serde_json::from_str(text).ok()
}
