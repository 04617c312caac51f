//! A conversation as template variables. Every string that came from a user passes through here.

use minijinja::Value;
use serde_json::Value as Json;

use crate::files::SPECIAL_NAMES;
use crate::redact::Redactor;
use crate::{Chat, Message, PastCall, Role, TextError, Tool, seal};

const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub(super) struct Context<'a> {
    redactor: &'a Redactor,
    knows_developer: bool,
    /// How much has been converted, from which the template's fuel follows.
    pub values: u64,
    pub bytes: u64,
}

impl<'a> Context<'a> {
    pub fn new(redactor: &'a Redactor, knows_developer: bool) -> Self {
        Context { redactor, knows_developer, values: 0, bytes: 0 }
    }

    /// `messages` and `tools` stand in for the chat's own.
    pub fn variables(
        &mut self,
        chat: &Chat,
        messages: &[Message],
        tools: &[Tool],
    ) -> Result<Value, TextError> {
        let mut reserved = OWN_VARIABLES.into_iter().chain(SPECIAL_NAMES);
        if let Some(name) = reserved.find(|name| chat.variables.contains_key(*name)) {
            return Err(TextError::ReservedVariable(name));
        }
        let tools: Option<Value> = (!tools.is_empty())
            .then(|| tools.iter().map(|tool| self.json(&tool.definition)).collect());
        let mut variables = vec![
            ("messages", messages.iter().map(|message| self.message(message)).collect()),
            ("tools", Value::from(tools)),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(!chat.omit_generation_prompt)),
        ];
        variables.extend(chat.variables.iter().map(|(name, value)| (&**name, self.json(value))));
        Ok(Value::from_pairs(variables))
    }

    fn message(&mut self, message: &Message) -> Value {
        let role = match message.role {
            Role::Developer if !self.knows_developer => Role::System,
            role => role,
        };
        let mut fields =
            vec![("role", role.name().into()), ("content", self.text(&message.content))];
        for (key, text) in [
            ("name", &message.name),
            ("reasoning_content", &message.reasoning),
            ("tool_call_id", &message.call_id),
        ] {
            fields.extend(text.as_ref().map(|text| (key, self.text(text))));
        }
        if !message.calls.is_empty() {
            fields.push(("tool_calls", message.calls.iter().map(|call| self.call(call)).collect()));
        }
        Value::from_pairs(fields)
    }

    fn call(&mut self, call: &PastCall) -> Value {
        let function = [("name", self.text(&call.name)), ("arguments", self.json(&call.arguments))];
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

    fn escaped(&mut self, text: &str) -> Value {
        self.bytes += text.len() as u64;
        seal::escape(text).into()
    }
}
