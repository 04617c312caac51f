//! Splits a reply into reasoning, content and tool calls.
//!
//! ```text
//! text and special tokens → the finder takes out calls → the splitter takes out reasoning
//! ```
//!
//! Each takes one character at a time, so the result cannot depend on how a reply is cut.

mod calls;
mod json;
mod pairs;
mod reasoning;
mod relaxed;
mod seeker;
mod syntax;
mod values;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Tool;
use crate::seal::{self, SEAL};
use calls::Finder;
use reasoning::Splitter;
pub(crate) use syntax::Syntax;

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    No,
    /// If it opens with the marker for that, such as `<think>`.
    Maybe,
    /// The prompt has opened it already.
    Yes,
}

/// A call, or its beginning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

    /// Appends a later one, without its seals.
    fn append(&mut self, later: Delta) {
        self.reasoning += &seal::unescape(&later.reasoning);
        self.content += &seal::unescape(&later.content);
        *self.arguments() += &seal::unescape(&later.continued);
        self.calls.extend(later.calls.iter().map(|call| ToolCall {
            name: seal::unescape(&call.name).into(),
            arguments: seal::unescape(&call.arguments).into(),
        }));
    }
}

/// The parser of one reply. Only markers, and the white space around them, are ever dropped: what
/// looks like a call and is not one stays text. But once a call has named a tool and opened its
/// arguments, those are passed on as they come, and it is a call however they end.
///
/// A marker that is a special token counts only as that token, and never when it is spelt out. As in
/// a prompt, a seal stands before the token.
///
/// The default one takes everything for content.
#[derive(Clone, Default)]
pub struct ReplyParser {
    syntax: Option<Arc<Syntax>>,
    splitter: Splitter,
    finder: Option<Finder>,
    /// The bytes of text that tokens have given, and those that have been pushed.
    decoded: usize,
    pushed: usize,
    /// What to put into the text for each special marker, and after how many bytes.
    markers: VecDeque<(usize, String)>,
}

impl ReplyParser {
    pub(crate) fn new(syntax: Arc<Syntax>, thinking: Thinking) -> ReplyParser {
        ReplyParser { syntax: Some(syntax), splitter: Splitter::new(thinking), ..Self::default() }
    }

    /// Looks for calls too. Unless `parallel`, the reply is over after the first.
    pub fn with_tools(self, tools: Arc<[Tool]>, parallel: bool) -> ReplyParser {
        ReplyParser { finder: Some(Finder::new(tools, parallel)), ..self }
    }

    /// Takes each token with the text that it was decoded to, which is none for a special token that
    /// is left out. That text is then to be pushed, at once or later.
    pub fn note(&mut self, id: u32, text: &str) {
        self.decoded += text.len();
        let Some(syntax) = &self.syntax else { return };
        if let Some(marker) = syntax.special(id, self.finder.is_some()) {
            self.markers.push_back(match text.ends_with(marker) {
                true => (self.decoded - marker.len(), SEAL.into()),
                false => (self.decoded, format!("{SEAL}{marker}")),
            });
        }
    }

    pub fn push(&mut self, mut text: &str, out: &mut Delta) {
        let Some(syntax) = self.syntax.clone() else { return out.content.push_str(text) };
        let mut sealed = Delta::default();
        let end = self.pushed + text.len();
        while let Some((at, marker)) = self.markers.pop_front_if(|(at, _)| *at <= end) {
            let before;
            (before, text) =
                text.split_at(text.floor_char_boundary(at.saturating_sub(self.pushed)));
            self.pushed += before.len();
            self.read(&seal::escape(before), &syntax, &mut sealed);
            self.read(&marker, &syntax, &mut sealed);
        }
        self.pushed = end;
        self.read(&seal::escape(text), &syntax, &mut sealed);
        out.append(sealed);
    }

    /// Whether the reply is inside its reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.splitter.is_reasoning()
    }

    /// Whether further text would be ignored.
    pub fn is_over(&self) -> bool {
        self.finder.as_ref().is_some_and(Finder::is_over)
    }

    /// Appends whatever was held back.
    pub fn finish(&mut self, out: &mut Delta) {
        let Some(syntax) = &self.syntax else { return };
        let mut sealed = Delta::default();
        if let Some(finder) = &mut self.finder {
            finder.finish(syntax, &mut self.splitter, &mut sealed);
        }
        self.splitter.finish(&mut sealed);
        out.append(sealed);
    }

    fn read(&mut self, text: &str, syntax: &Syntax, out: &mut Delta) {
        match &mut self.finder {
            Some(finder) => finder.push(text, syntax, &mut self.splitter, out),
            None => self.splitter.push(text, syntax, out),
        }
    }
}

#[cfg(test)]
mod tests;
