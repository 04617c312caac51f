//! Anthropic's `system` and `messages`, as a conversation.

use plimsoll_text::{Message, PastCall, Role};
use serde_json::Value;

use crate::api::body::JsonBudget;
use crate::api::error::ApiError;
use crate::api::request::Fields;
use crate::api::request::messages::{self, content};

/// An agent sends this header as its first block of `system`. It is not meant for the model, and
/// since it varies it would keep the whole prompt out of the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub(super) fn read(fields: &mut Fields) -> Result<Vec<Message>, ApiError> {
    let mut all = Vec::new();
    if fields.has("system") {
        let is_text = |text: &String| !text.starts_with(BILLING_HEADER) || text.contains('\n');
        let system = content(fields, "system", |kind, it| Ok(text(kind, it)?.filter(is_text)))?;
        all.extend((!system.is_empty()).then(|| Message::new(Role::System, system)));
    }
    let (list, mut budget) = (fields.require::<Vec<Value>>("messages")?, JsonBudget::new(0));
    if list.is_empty() {
        return Err(fields.invalid("messages", "must hold at least one message"));
    }
    messages::each("messages", list, |message| turn(message, &mut budget, &mut all))?;
    Ok(all)
}

/// Each result in a turn becomes a tool's message, before whatever else the turn says.
fn turn(
    mut fields: Fields,
    budget: &mut JsonBudget,
    all: &mut Vec<Message>,
) -> Result<(), ApiError> {
    let (mut message, before) = (Message::new(messages::role(&mut fields)?, ""), all.len());
    let is_assistants = message.role == Role::Assistant;
    message.content = content(&mut fields, "content", |kind, block| {
        match kind {
            "thinking" if is_assistants => {
                let thinking: String = block.take("thinking")?.unwrap_or_default();
                message.reasoning.get_or_insert_default().push_str(&thinking);
            }
            "tool_use" if is_assistants => {
                let arguments = messages::arguments(block.take("input")?, budget);
                let (id, name) = (block.take("id")?, block.require("name")?);
                message.calls.push(PastCall { id, name, arguments });
            }
            "tool_result" => {
                let has_failed = block.take("is_error")?.unwrap_or(false);
                let mut result = String::from(if has_failed { "Error: " } else { "" });
                if block.has("content") {
                    result += &content(block, "content", text)?;
                }
                let call_id = block.take("tool_use_id")?;
                all.push(Message { call_id, ..Message::new(Role::Tool, result) });
            }
            // Another server's sealed thinking, and its record of the tools that it ran itself.
            "redacted_thinking" | "server_tool_use" | "mcp_tool_use" | "container_upload"
                if is_assistants => {}
            _ if is_assistants && kind.ends_with("_tool_result") => {}
            _ => return text(kind, block),
        }
        Ok(None)
    })?;
    if all.len() == before || is_assistants || !message.content.is_empty() {
        all.push(message);
    }
    Ok(())
}

/// The blocks that are text under another name.
fn text(kind: &str, block: &mut Fields) -> Result<Option<String>, ApiError> {
    let body = match kind {
        "tool_reference" => return block.require("tool_name").map(Some),
        "compaction" => return block.take("content"),
        "search_result" => messages::text(block, "content")?,
        "document" => {
            let mut source = Fields::at(block.param("source"), block.require("source")?)?;
            match source.require::<String>("type")?.as_str() {
                "text" => source.require("data")?,
                "content" => messages::text(&mut source, "content")?,
                _ => return Err(source.invalid("type", "must be text: this model reads only text")),
            }
        }
        _ => return messages::text_part(kind, block),
    };
    let labels: [Option<String>; 3] =
        [block.take("title")?, block.take("source")?, block.take("context")?];
    Ok(Some(labels.into_iter().flatten().chain([body]).collect::<Vec<_>>().join("\n")))
}
