//! A response's `instructions` and `input`, as a conversation.

use plimsoll_text::{Message, PastCall, Role};
use serde_json::{Value, json};

use super::needs_storage;
use super::toolset::{self, Toolset};
use crate::api::body::JsonBudget;
use crate::api::error::ApiError;
use crate::api::request::{Fields, messages};

pub(super) fn read(
    fields: &mut Fields,
    window: usize,
    tools: &mut Toolset,
) -> Result<Vec<Message>, ApiError> {
    let instructions = fields.take("instructions")?.filter(|text: &String| !text.is_empty());
    let mut all = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    match fields.require("input")? {
        Value::String(text) => all.push(Message::new(Role::User, text)),
        Value::Array(items) => {
            let mut budget = JsonBudget::new(window);
            messages::each("input", items, |mut fields| match fields.peek("type") {
                Some(kind) if kind == "additional_tools" => tools.read(&mut fields),
                _ => item(fields, &mut budget, &mut all),
            })?;
        }
        _ => return Err(fields.invalid("input", "must be a string or a list of items")),
    }
    Ok(all)
}

/// Reasoning, text and calls are separate items, but one turn of the assistant's.
fn item(mut item: Fields, budget: &mut JsonBudget, all: &mut Vec<Message>) -> Result<(), ApiError> {
    let unnamed = if item.has("id") && !item.has("role") { "item_reference" } else { "message" };
    match item.take::<String>("type")?.as_deref().unwrap_or(unnamed) {
        "message" => match (messages::role(&mut item)?, messages::text(&mut item, "content")?) {
            (Role::Assistant, text) => assistants_turn(all, is_unfinished).content.push_str(&text),
            (role, text) => all.push(Message::new(role, text)),
        },
        // Another server's may have only a summary, or only sealed content, which is passed over.
        "reasoning" => {
            let texts =
                [messages::text(&mut item, "content")?, messages::text(&mut item, "summary")?];
            if let Some(text) = texts.into_iter().find(|text| !text.is_empty()) {
                assistants_turn(all, is_unfinished)
                    .reasoning
                    .get_or_insert_default()
                    .push_str(&text);
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => messages::arguments(item.take("arguments")?, budget),
                _ => json!({"input": item.take::<Value>("input")?}),
            };
            let (namespace, name) =
                (item.take::<String>("namespace")?, item.require::<String>("name")?);
            let (id, name) = (item.take("call_id")?, toolset::joined(namespace.as_deref(), &name));
            assistants_turn(all, |_| true).calls.push(PastCall { id, name, arguments });
        }
        "item_reference" => return Err(needs_storage(&item, "id")),
        // The client ran one of OpenAI's own kinds of tool, such as its shell.
        kind if kind == "program" || kind.ends_with("_call") && item.has("call_id") => {
            let (id, name) = (item.take("call_id")?, kind.trim_end_matches("_call").into());
            item.pass_over(&["id", "status", "fingerprint"]);
            let call = PastCall { id, name, arguments: item.into_rest() };
            assistants_turn(all, |_| true).calls.push(call);
        }
        "computer_call_output" => {
            return Err(item.invalid("output", "is a screenshot, but this model reads only text"));
        }
        kind if kind.ends_with("_output") => {
            let call_id = item.take("call_id")?;
            let output = if kind.starts_with("function") || kind.starts_with("custom") {
                messages::text(&mut item, "output")?
            } else {
                item.pass_over(&["id"]);
                item.into_rest().to_string()
            };
            all.push(Message { call_id, ..Message::new(Role::Tool, output) });
        }
        // Another server's record of a tool that it ran itself.
        kind if kind.ends_with("_call") || kind.starts_with("mcp_") => {}
        kind => return Err(item.invalid("type", format!("is `{kind}`, which cannot be read here"))),
    }
    Ok(())
}

/// It has said nothing yet, or its calls' results have yet to follow it.
fn is_unfinished(turn: &Message) -> bool {
    turn.content.is_empty() || !turn.calls.is_empty()
}

/// The last turn, if it is the assistant's and `goes_on`, or else a new one.
fn assistants_turn(all: &mut Vec<Message>, goes_on: impl Fn(&Message) -> bool) -> &mut Message {
    if !all.last().is_some_and(|last| last.role == Role::Assistant && goes_on(last)) {
        all.push(Message::new(Role::Assistant, ""));
    }
    all.last_mut().expect("a turn was just added")
}
