//! A conversation, before its template is applied.
//!
//! None of these types has `Debug`, so that a prompt cannot reach a log by accident.

use serde_json::{Map, Value};

/// What a chat template renders.
#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// Further template variables, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Leave out the opening of the assistant's turn.
    pub omit_generation_prompt: bool,
}

impl Chat {
    /// A conversation of one message.
    pub fn user(content: &str) -> Chat {
        Chat { messages: vec![Message::new(Role::User, content)], ..Chat::default() }
    }
}

/// Who speaks. It is a closed set, because templates write a role into a turn's header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    /// The same as `System`, unless the template knows the word.
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    const ALL: [Role; 5] = [Role::System, Role::Developer, Role::User, Role::Assistant, Role::Tool];

    pub fn named(name: &str) -> Option<Role> {
        Role::ALL.into_iter().find(|role| role.name() == name)
    }

    pub(crate) fn instructs(self) -> bool {
        matches!(self, Role::System | Role::Developer)
    }

    pub fn name(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::Developer => "developer",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

/// One turn.
#[derive(Clone, Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub calls: Vec<PastCall>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Message {
        Message { role, content: content.into(), ..Message::default() }
    }
}

/// A call that the assistant made earlier.
#[derive(Clone)]
pub struct PastCall {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Value,
}

/// A function that the model may call.
#[derive(Clone)]
pub struct Tool {
    pub name: String,
    /// `{"type": "function", "function": {…}}` with its keys in the client's order, which the
    /// prompt keeps.
    pub definition: Value,
}

impl Tool {
    /// The JSON schema of its arguments, or `null`.
    pub fn parameters(&self) -> &Value {
        &self.definition["function"]["parameters"]
    }

    /// Whether its arguments must follow the schema even when the model chooses to call it.
    pub fn is_strict(&self) -> bool {
        self.definition["function"]["strict"] == true
    }
}
