//! Tools for a model whose template would drop them: they are written into ordinary messages, in
//! the model's own call format.
//!
//! The messages' texts are clean already, so what is added to them is masked and escaped here. JSON
//! is masked before it is written, as its escapes would hide the boundaries of words.

use serde_json::{Value, json};

use crate::format::{Writer, spaced};
use crate::redact::Redactor;
use crate::{Message, Role, Tool, seal};

const INTRODUCTION: &str = "You can call these functions:";
const INSTRUCTION: &str = "To call one, reply in this form:\n";

/// The conversation with only system, user and assistant text.
pub(super) fn without_calls(
    given: Vec<Message>,
    writer: &Writer,
    redactor: &Redactor,
) -> Vec<Message> {
    let mut messages: Vec<Message> = Vec::with_capacity(given.len() + 1);
    let mut after_result = false;
    for mut message in given {
        let is_result = message.role == Role::Tool;
        if is_result {
            let result = format!("<tool_response>\n{}\n</tool_response>", message.content);
            match messages.last_mut().filter(|_| after_result) {
                Some(results) => append(&mut results.content, "\n", &result),
                None => messages.push(Message::new(Role::User, result)),
            }
        } else {
            let calls = std::mem::take(&mut message.calls);
            let masked = calls
                .iter()
                .map(|call| (redactor.apply(&call.name), redactor.apply_to_json(&call.arguments)));
            let masked: Vec<_> = masked.collect();
            let masked: Vec<_> = masked.iter().map(|(name, it)| (&**name, &**it)).collect();
            if !masked.is_empty() {
                append(&mut message.content, "\n", &writer.calls(&masked, Value::to_string));
            }
            messages.push(message);
        }
        after_result = is_result;
    }
    messages
}

/// Adds the tools, and how to call them, to the first message.
pub(super) fn offer(
    messages: &mut Vec<Message>,
    tools: &[Tool],
    writer: &Writer,
    redactor: &Redactor,
    takes_system: bool,
) {
    if messages.first().is_none_or(|first| takes_system && !first.role.instructs()) {
        messages.insert(0, Message::new(Role::System, ""));
    }
    let opening = &mut messages[0].content;
    let functions = tools.iter().map(|tool| redactor.apply_to_json(&tool.definition["function"]));
    append(opening, "\n\n", INTRODUCTION);
    if let Some([open, close]) = writer.format.listing {
        let list = functions.map(|function| spaced(&function)).collect::<Vec<_>>().join(", ");
        let [open, close] = [open, close].map(|marker| writer.markup(marker));
        opening.push_str(&format!("{open}[{}]{close}", seal::escape(&list)));
    } else {
        functions.for_each(|it| append(opening, "\n", &seal::escape(&it.to_string())));
    }
    let example =
        writer.calls(&[("the function's name", &json!({"an argument": "its value"}))], spaced);
    append(opening, "\n\n", &format!("{INSTRUCTION}{example}"));
}

pub(super) fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() {
        text.push_str(separator);
    }
    text.push_str(more);
}
