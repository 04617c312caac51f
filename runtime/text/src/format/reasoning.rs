//! The formats of reasoning.

use crate::Thinking;

/// A reply is `(open REASONING close)? answer ANSWER`, of which those three are
/// [patterns](super::Pattern).
pub(crate) struct ReasoningFormat {
    pub name: &'static str,
    /// What the source of a template that teaches it holds.
    pub signs: &'static [&'static str],
    pub open: &'static str,
    pub close: &'static str,
    /// Empty unless every part of a reply is a message with a header. A call is then in place of
    /// this and the answer.
    pub answer: &'static str,
    /// The header of a message that announces a call.
    pub preamble: Option<&'static str>,
    /// Whether the markers count anywhere, and not only around the start of a reply.
    pub recurs: bool,
    /// What else the parser takes to start reasoning, and to start or go on with the answer.
    pub other_opens: &'static [&'static str],
    pub other_closes: &'static [&'static str],
    /// The tokens that end a reply, whether or not the checkpoint lists them.
    pub ends: &'static [&'static str],
    /// The levels that the model knows, where its template passes any word on.
    pub efforts: Option<&'static [&'static str]>,
}

impl ReasoningFormat {
    /// For a grammar that is asked to allow reasoning on a model that is not known to reason.
    pub const DEFAULT: &ReasoningFormat = &THINK;

    /// For a prompt that ends so.
    pub fn after(&self, prompt: &str) -> Thinking {
        let answered = if self.answer.is_empty() { self.close } else { self.answer };
        match prompt.trim_end() {
            text if text.ends_with(self.open.trim_end()) => Thinking::Yes,
            text if text.ends_with(answered) => Thinking::No,
            _ => Thinking::Maybe,
        }
    }

    /// For a reply that continues this text of its own.
    pub fn within(&self, begun: &str) -> Thinking {
        let has_opened = begun.trim_start().starts_with(self.open.trim_end());
        if has_opened && !begun.contains(self.close) { Thinking::Yes } else { Thinking::No }
    }
}

/// The first whose signs a template has is that template's.
pub(super) const ALL: [&ReasoningFormat; 4] = [&HARMONY, &GEMMA4, &MISTRAL, &THINK];

const THINK: ReasoningFormat = ReasoningFormat {
    name: "think",
    signs: &["</think>"],
    open: "<think>",
    close: "</think>",
    answer: "",
    preamble: None,
    recurs: false,
    other_opens: &[],
    other_closes: &[],
    ends: &[],
    efforts: None,
};

const MISTRAL: ReasoningFormat = ReasoningFormat {
    name: "mistral",
    signs: &["[/THINK]"],
    open: "[THINK]",
    close: "[/THINK]",
    ..THINK
};

const GEMMA4: ReasoningFormat = ReasoningFormat {
    name: "gemma4",
    signs: &["<channel|>"],
    open: "<|channel>thought\n",
    close: "<channel|>",
    recurs: true,
    ..THINK
};

const HARMONY: ReasoningFormat = ReasoningFormat {
    name: "harmony",
    signs: &["<|channel|>", "<|message|>"],
    open: "<|channel|>analysis<|message|>",
    close: "<|end|><|start|>assistant",
    answer: "<|channel|>final<|message|>",
    preamble: Some("<|channel|>commentary<|message|>"),
    recurs: true,
    other_opens: &["<|channel|>analysis{any}<|message|>"],
    other_closes: &["<|channel|>{any}<|message|>", "<|end|>", "<|start|>assistant"],
    ends: &["<|return|>", "<|call|>"],
    efforts: Some(&["low", "medium", "high"]),
};
