//! The items of a response's `output`.

use std::borrow::Cow;

use super::toolset::Names;
use crate::api::run::{Piece, Score};
use crate::api::wire::{Object, Reply, logprobs};

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Kind {
    Reasoning,
    Message,
    Call { name: String, namespace: Option<String>, is_custom: bool },
}

impl Kind {
    /// The kind of item that a piece begins, if it can begin one.
    pub fn of(piece: Piece, names: &Names) -> Option<Kind> {
        match piece {
            Piece::Reasoning(_) => Some(Kind::Reasoning),
            Piece::Text(_) => Some(Kind::Message),
            Piece::Arguments(_) => None,
            Piece::Call(call) => {
                let known = names.get(&call.name);
                let namespace = known.and_then(|known| known.namespace.clone());
                let name = call.name[namespace.as_ref().map_or(0, |it| it.len() + 1)..].into();
                let is_custom = known.is_some_and(|known| known.is_custom);
                Some(Kind::Call { name, namespace, is_custom })
            }
        }
    }

    /// What the names of its text's events start with, and the field in which the last has it all.
    pub fn events(&self) -> (&'static str, &'static str) {
        match self {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Message => ("output_text", "text"),
            Kind::Call { is_custom: false, .. } => ("function_call_arguments", "arguments"),
            Kind::Call { is_custom: true, .. } => ("custom_tool_call_input", "input"),
        }
    }
}

/// An item, as far as it has got.
pub(super) struct Item<'a> {
    pub reply: &'a Reply,
    pub index: usize,
    pub kind: &'a Kind,
    pub text: &'a str,
    pub scores: &'a [Score],
}

impl Item<'_> {
    pub fn id(&self) -> String {
        let prefix = match self.kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { is_custom: false, .. } => "fc",
            Kind::Call { is_custom: true, .. } => "ctc",
        };
        self.reply.item_id(prefix, 0, self.index)
    }

    /// Its text as the client knows it. A custom tool's is inside the arguments that the model wrote.
    pub fn said(&self) -> Cow<'_, str> {
        let Kind::Call { is_custom: true, .. } = self.kind else { return self.text.into() };
        #[derive(serde::Deserialize)]
        struct Arguments {
            input: String,
        }
        serde_json::from_str(self.text).map_or(self.text.into(), |it: Arguments| it.input.into())
    }

    /// The one part of its content, unless it is a call.
    pub fn part(&self) -> Option<Object> {
        let part = Object::new().with("type", self.kind.events().0).with("text", self.text);
        match self.kind {
            Kind::Reasoning => Some(part),
            Kind::Message => Some(self.with_scores(part.with_list("annotations", []))),
            Kind::Call { .. } => None,
        }
    }

    pub fn with_scores(&self, object: Object) -> Object {
        let scores = logprobs::for_chat(self.scores, self.reply.tokenizer());
        if *self.kind == Kind::Message { object.with_list("logprobs", scores) } else { object }
    }

    pub fn object(&self, status: &str) -> Object {
        let item = Object::new().with("id", self.id()).with("status", status);
        let content = self.part().filter(|_| status != "in_progress");
        match self.kind {
            Kind::Reasoning => item
                .with("type", "reasoning")
                .with_list("summary", [])
                .with_list("content", content),
            Kind::Message => {
                item.with("type", "message").with("role", "assistant").with_list("content", content)
            }
            Kind::Call { name, namespace, is_custom } => item
                .with("type", if *is_custom { "custom_tool_call" } else { "function_call" })
                .with("call_id", self.reply.item_id("call", 0, self.index))
                .with("name", name)
                .with_some("namespace", namespace.as_ref())
                .with(self.kind.events().1, self.said()),
        }
    }
}
