//! Splits a reply into reasoning, content and tool calls.
//!
//! The parsers take one character at a time, so the result cannot depend on how a reply is cut.

mod arguments;
mod calls;
mod reasoning;
mod seeker;
mod tools;

use std::sync::Arc;

use crate::Tool;
use reasoning::ReasoningParser;
use tools::ToolParser;

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const END_CALL: &str = "</tool_call>";
const KEY: &str = "<arg_key>";
const END_KEY: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const END_VALUE: &str = "</arg_value>";

/// The markers that the parsers must see, even where a tokenizer calls them special.
pub(crate) const MARKERS: [&str; 8] =
    [THINK, END_THINK, CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE];

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`
    Qwen,
    /// `{"name": "f", "parameters": {"x": 1}}`, at the start of the reply.
    Llama,
    /// `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`
    Glm,
}

impl ToolFormat {
    /// The format that a template teaches its model, if it is one of these.
    pub(crate) fn of_template(source: &str) -> Option<ToolFormat> {
        let has = |text| source.contains(text);
        if !has("tools") || has("<function=") {
            None
        } else if has(CALL) && has(KEY) {
            Some(ToolFormat::Glm)
        } else if has(CALL) && has("tool_calls") {
            Some(ToolFormat::Qwen)
        } else if has("<|start_header_id|>") && has("\"parameters\"") {
            Some(ToolFormat::Llama)
        } else {
            None
        }
    }

    /// Whether a template that cannot write calls still asks for them as [`ToolFormat::Qwen`].
    pub(crate) fn is_tagged_json(source: &str) -> bool {
        source.contains(CALL) && !source.contains("<function=") && !source.contains(KEY)
    }
}

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    No,
    /// If it opens with `<think>`.
    Maybe,
    /// The prompt has opened it already.
    Yes,
}

impl Thinking {
    /// For a reasoning model whose prompt ends so.
    pub(crate) fn after(prompt: &str) -> Thinking {
        match prompt.trim_end() {
            text if text.ends_with(THINK) => Thinking::Yes,
            text if text.ends_with(END_THINK) => Thinking::No,
            _ => Thinking::Maybe,
        }
    }

    /// For the reply of a reasoning model that continues this text of its own.
    pub fn within(begun: &str) -> Thinking {
        let is_open = begun.trim_start().starts_with(THINK) && !begun.contains(END_THINK);
        if is_open { Thinking::Yes } else { Thinking::No }
    }
}

/// A call, or its beginning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, unless the model spoilt it or the reply ended first.
    pub arguments: String,
}

/// More of a reply. Parsers only append to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub reasoning: String,
    pub content: String,
    /// More of the arguments of the last call that an earlier delta began.
    pub continued: String,
    pub calls: Vec<ToolCall>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.size() == 0
    }

    /// The bytes of all its text.
    pub fn size(&self) -> usize {
        let calls: usize = self.calls.iter().map(|it| it.name.len() + it.arguments.len()).sum();
        self.reasoning.len() + self.content.len() + self.continued.len() + calls
    }

    /// Where the latest call's arguments go on.
    fn arguments(&mut self) -> &mut String {
        self.calls.last_mut().map_or(&mut self.continued, |call| &mut call.arguments)
    }
}

/// The parser of one reply. Only markers, and the white space around them, are ever dropped: what
/// looks like a call and is not one stays content. But once a call has named a tool and opened its
/// arguments, those are passed on as they come, and it is a call however they end.
#[derive(Clone)]
pub struct ReplyParser {
    reasoning: ReasoningParser,
    tools: Option<ToolParser>,
    /// Text on its way from one parser to the other.
    answer: String,
}

impl ReplyParser {
    /// A parser that looks for no tool calls.
    pub fn new(thinking: Thinking) -> ReplyParser {
        ReplyParser {
            reasoning: ReasoningParser::new(thinking),
            tools: None,
            answer: String::new(),
        }
    }

    /// Looks for calls too. Unless `parallel`, the reply is over after the first.
    pub fn with_tools(self, format: ToolFormat, tools: Arc<[Tool]>, parallel: bool) -> ReplyParser {
        ReplyParser { tools: Some(ToolParser::new(format, tools, parallel)), ..self }
    }

    pub fn push(&mut self, text: &str, out: &mut Delta) {
        text.chars()
            .for_each(|next| self.reasoning.push(next, &mut out.reasoning, &mut self.answer));
        self.pass_on(out);
    }

    /// Whether the reply is inside its reasoning.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.reasoning, ReasoningParser::BeforeReasoning | ReasoningParser::Reasoning(_))
    }

    /// Whether further text would be ignored.
    pub fn is_over(&self) -> bool {
        self.tools.as_ref().is_some_and(ToolParser::is_over)
    }

    /// Appends whatever was held back.
    pub fn finish(&mut self, out: &mut Delta) {
        self.reasoning.finish(&mut out.reasoning, &mut self.answer);
        self.pass_on(out);
        if let Some(tools) = &mut self.tools {
            tools.finish(out);
        }
    }

    fn pass_on(&mut self, out: &mut Delta) {
        match &mut self.tools {
            Some(tools) => self.answer.chars().for_each(|next| tools.push(next, out)),
            None => out.content.push_str(&self.answer),
        }
        self.answer.clear();
    }
}

#[cfg(test)]
mod tests;
