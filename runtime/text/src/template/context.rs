//! A conversation as template variables. Every string that came from a user passes through here.

use std::borrow::Cow;

use minijinja::Value;
use serde_json::{Value as Json, json};

use super::habits::{Habits, ReasoningAt};
use crate::files::SPECIAL_NAMES;
use crate::format::spaced;
use crate::redact::Redactor;
use crate::{Chat, Message, PastCall, Role, TextError, Tool, seal};

const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub(super) struct Context<'a> {
    redactor: &'a Redactor,
    habits: &'a Habits,
    /// How much has been converted, from which the template's fuel follows.
    pub values: u64,
    pub bytes: u64,
}

impl<'a> Context<'a> {
    pub fn new(redactor: &'a Redactor, habits: &'a Habits) -> Self {
        Context { redactor, habits, values: 0, bytes: 0 }
    }

    /// A copy whose content and reasoning are masked and escaped. Sealed markers may then be added.
    pub fn cleaned(&self, message: &Message) -> Message {
        let clean = |text: &String| seal::escape(&self.redactor.apply(text)).into_owned();
        Message {
            role: message.role,
            content: clean(&message.content),
            reasoning: message.reasoning.as_ref().map(clean),
            name: message.name.clone(),
            calls: message.calls.clone(),
            call_id: message.call_id.clone(),
        }
    }

    /// `tools`, and `messages` that are [`Context::cleaned`], stand in for the chat's own.
    pub fn variables(
        &mut self,
        chat: &Chat,
        messages: Vec<Message>,
        tools: &[Tool],
    ) -> Result<Value, TextError> {
        let mut reserved = OWN_VARIABLES.into_iter().chain(SPECIAL_NAMES);
        if let Some(name) = reserved.find(|name| chat.variables.contains_key(*name)) {
            return Err(TextError::ReservedVariable(name));
        }
        let tools: Option<Value> =
            (!tools.is_empty()).then(|| tools.iter().map(|tool| self.tool(tool)).collect());
        let mut variables = vec![
            ("messages", messages.into_iter().map(|message| self.message(message)).collect()),
            ("tools", Value::from(tools)),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(!chat.omit_generation_prompt)),
        ];
        variables.extend(chat.variables.iter().map(|(name, value)| (&**name, self.json(value))));
        Ok(Value::from_pairs(variables))
    }

    fn tool(&mut self, tool: &Tool) -> Value {
        let absent = [
            ("description", json!("")),
            ("parameters", json!({"type": "object", "properties": {}})),
        ];
        let function = &tool.definition["function"];
        let absent = absent.into_iter().filter(|(key, _)| function[key].is_null());
        let mut definition = Cow::Borrowed(&tool.definition);
        for (key, empty) in absent.filter(|_| self.habits.needs_whole_tools && function.is_object())
        {
            definition.to_mut()["function"][key] = empty;
        }
        self.json(&definition)
    }

    fn message(&mut self, message: Message) -> Value {
        let role = match message.role {
            Role::Developer if !self.habits.knows_developer => Role::System,
            role => role,
        };
        let mut content = match self.habits.needs_calls_alone && !message.calls.is_empty() {
            true => ().into(),
            false => self.clean(message.content),
        };
        let reasoning = message.reasoning.map(|text| self.clean(text));
        let reasoning = match self.habits.reasoning_at.unwrap_or(ReasoningAt::USUAL) {
            ReasoningAt::Field(key) => reasoning.map(|text| (key, text)),
            ReasoningAt::Part => {
                if let Some(text) = reasoning.filter(|_| role == Role::Assistant) {
                    let part = |(kind, text): (&str, Value)| {
                        Value::from_pairs([("type", kind.into()), (kind, text)])
                    };
                    let parts = [("thinking", text), ("text", content)];
                    content = parts.into_iter().map(part).collect();
                }
                None
            }
        };
        let mut fields = vec![("role", role.name().into()), ("content", content)];
        fields.extend(message.name.map(|name| ("name", self.text(&name))));
        fields.extend(reasoning);
        fields.extend(message.call_id.map(|id| ("tool_call_id", self.text(&id))));
        if !message.calls.is_empty() {
            fields.push(("tool_calls", message.calls.iter().map(|call| self.call(call)).collect()));
        }
        Value::from_pairs(fields)
    }

    fn call(&mut self, call: &PastCall) -> Value {
        let arguments = match self.habits.needs_text_arguments {
            true => self.escaped(&spaced(&self.redactor.apply_to_json(&call.arguments))),
            false => self.json(&call.arguments),
        };
        let function = [("name", self.text(&call.name)), ("arguments", arguments)];
        let id = call.id.as_ref().map(|id| ("id", self.text(id)));
        let rest = [("type", "function".into()), ("function", Value::from_pairs(function))];
        Value::from_pairs(id.into_iter().chain(rest))
    }

    fn json(&mut self, value: &Json) -> Value {
        let masked = self.redactor.apply_to_json(value);
        self.convert(&masked)
    }

    fn convert(&mut self, value: &Json) -> Value {
        self.values += 1;
        match value {
            Json::Null => ().into(),
            Json::Bool(truth) => (*truth).into(),
            Json::Number(number) => {
                number.as_i128().map_or_else(|| number.as_f64().into(), Value::from)
            }
            Json::String(text) => self.escaped(text),
            Json::Array(items) => items.iter().map(|item| self.convert(item)).collect(),
            Json::Object(fields) => Value::from_pairs(
                fields.iter().map(|(key, value)| (self.escaped(key), self.convert(value))),
            ),
        }
    }

    fn text(&mut self, text: &str) -> Value {
        self.values += 1;
        self.escaped(&self.redactor.apply(text))
    }

    fn clean(&mut self, text: String) -> Value {
        self.values += 1;
        self.bytes += text.len() as u64;
        text.into()
    }

    fn escaped(&mut self, text: &str) -> Value {
        self.bytes += text.len() as u64;
        seal::escape(text).into()
    }
}
