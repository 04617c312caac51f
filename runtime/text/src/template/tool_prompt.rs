//! Tools for a model whose template would drop them: they are written into ordinary messages, in
//! Qwen's call format.

use serde_json::json;

use crate::redact::Redactor;
use crate::{Chat, Message, Role, Tool};

const INTRODUCTION: &str = "You can call these functions:";
const INSTRUCTION: &str = "To call one, reply in this form:\n<tool_call>\n\
    {\"name\": \"the function's name\", \"arguments\": {\"an argument\": \"its value\"}}\n</tool_call>";

pub(super) fn is_needed(chat: &Chat) -> bool {
    let uses_tools = |message: &Message| message.role == Role::Tool || !message.calls.is_empty();
    !chat.tools.is_empty() || chat.messages.iter().any(uses_tools)
}

/// The conversation with only system, user and assistant text, and an offer of `tools`.
/// JSON is masked before it is written, as its escapes would hide the boundaries of words.
pub(super) fn messages(
    chat: &Chat,
    tools: &[Tool],
    redactor: &Redactor,
    takes_system: bool,
) -> Vec<Message> {
    let mut messages: Vec<Message> = Vec::with_capacity(chat.messages.len() + 1);
    let mut after_result = false;
    for message in &chat.messages {
        if message.role == Role::Tool {
            let result = format!("<tool_response>\n{}\n</tool_response>", message.content);
            match messages.last_mut().filter(|_| after_result) {
                Some(results) => append(&mut results.content, "\n", &result),
                None => messages.push(Message::new(Role::User, result)),
            }
        } else {
            let mut plain = message.clone();
            for call in std::mem::take(&mut plain.calls) {
                let call = json!({"name": call.name, "arguments": call.arguments});
                let call = format!("<tool_call>\n{}\n</tool_call>", redactor.apply_to_json(&call));
                append(&mut plain.content, "\n", &call);
            }
            messages.push(plain);
        }
        after_result = message.role == Role::Tool;
    }

    if !tools.is_empty() {
        let instructs = |first: &Message| matches!(first.role, Role::System | Role::Developer);
        if messages.first().is_none_or(|first| takes_system && !instructs(first)) {
            messages.insert(0, Message::new(Role::System, ""));
        }
        let opening = &mut messages[0].content;
        append(opening, "\n\n", INTRODUCTION);
        for tool in tools {
            append(
                opening,
                "\n",
                &redactor.apply_to_json(&tool.definition["function"]).to_string(),
            );
        }
        append(opening, "\n\n", INSTRUCTION);
    }
    messages
}

pub(super) fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() {
        text.push_str(separator);
    }
    text.push_str(more);
}
