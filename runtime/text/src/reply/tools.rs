//! Finds where tool calls start and end.

use std::sync::Arc;

use super::seeker::Seeker;
use super::{CALL, Delta, END_CALL, END_VALUE, ToolCall, ToolFormat, VALUE, calls};
use crate::Tool;

#[derive(Clone)]
pub(super) struct ToolParser {
    format: ToolFormat,
    tools: Arc<[Tool]>,
    parallel: bool,
    has_called: bool,
    state: State,
}

#[derive(Clone)]
enum State {
    /// Content, until `<tool_call>`.
    Seeking(Seeker),
    /// Where a bare JSON call may start; holds the separators seen so far.
    Expecting(String),
    /// `opening` is what led up to the body, kept in case this is no call after all.
    Call {
        opening: String,
        body: Body,
    },
    Content,
    Over,
}

impl ToolParser {
    pub fn new(format: ToolFormat, tools: Arc<[Tool]>, parallel: bool) -> ToolParser {
        ToolParser { format, tools, parallel, has_called: false, state: State::outside(format) }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    pub fn push(&mut self, next: char, out: &mut Delta) {
        match &mut self.state {
            State::Over => {}
            State::Content => out.content.push(next),
            State::Seeking(seeker) => {
                if let Some(opening) = seeker.push(next, &mut out.content) {
                    self.state = State::Call { opening, body: Body::default() };
                }
            }
            State::Expecting(held) if next.is_whitespace() || (self.has_called && next == ';') => {
                held.push(next);
            }
            State::Expecting(held) if next == '{' => {
                self.state = State::Call { opening: std::mem::take(held), body: Body::default() };
                self.push(next, out);
            }
            State::Expecting(held) => {
                out.content.extend(held.chars().chain([next]));
                self.state = State::Content;
            }
            State::Call { body, .. } => {
                body.push(next);
                let ended = match self.format {
                    ToolFormat::Llama => body.depth == 0,
                    _ => !body.quoted && body.text.ends_with(END_CALL),
                };
                if ended {
                    self.close(out);
                }
            }
        }
    }

    pub fn finish(&mut self, out: &mut Delta) {
        match &mut self.state {
            State::Call { .. } => self.close(out),
            State::Seeking(seeker) if !(self.has_called && seeker.holds_only_space()) => {
                seeker.flush(&mut out.content);
            }
            State::Expecting(held) if !self.has_called => out.content.push_str(held),
            _ => {}
        }
        self.state = State::Over;
    }

    fn close(&mut self, out: &mut Delta) {
        let outside = State::outside(self.format);
        let State::Call { opening, body } = std::mem::replace(&mut self.state, outside) else {
            return;
        };
        match self.read(&body) {
            Some(call) => {
                out.calls.push(call);
                self.has_called = true;
                if !self.parallel {
                    self.state = State::Over;
                }
            }
            None => {
                out.content.extend([opening, body.text]);
                if self.format == ToolFormat::Llama {
                    self.state = State::Content;
                }
            }
        }
    }

    fn read(&self, body: &Body) -> Option<ToolCall> {
        let closed = body.text.strip_suffix(END_CALL);
        match self.format {
            // Without a marker, only the name tells a call from an answer in JSON.
            ToolFormat::Llama => calls::json(&body.text)
                .filter(|call| self.tools.iter().any(|tool| tool.name == call.name)),
            // JSON shows by itself that it is whole; a list of arguments needs its end marker.
            ToolFormat::Glm if body.is_json == Some(false) => calls::tagged(closed?, &self.tools),
            ToolFormat::Glm | ToolFormat::Qwen => calls::json(closed.unwrap_or(&body.text)),
        }
    }
}

impl State {
    fn outside(format: ToolFormat) -> State {
        match format {
            ToolFormat::Llama => State::Expecting(String::new()),
            ToolFormat::Qwen | ToolFormat::Glm => State::Seeking(Seeker::new(CALL)),
        }
    }
}

/// A call's text so far, and whether its end is inside an argument's value.
#[derive(Clone, Default)]
struct Body {
    text: String,
    /// Unknown until the first character that is not white space.
    is_json: Option<bool>,
    quoted: bool,
    escaped: bool,
    /// Open braces.
    depth: usize,
}

impl Body {
    fn push(&mut self, next: char) {
        self.text.push(next);
        if !next.is_whitespace() {
            self.is_json.get_or_insert(next == '{');
        }
        if self.is_json != Some(true) {
            self.quoted ^= self.text.ends_with(if self.quoted { END_VALUE } else { VALUE });
            return;
        }
        match next {
            _ if self.escaped => self.escaped = false,
            '\\' if self.quoted => self.escaped = true,
            '"' => self.quoted = !self.quoted,
            '{' if !self.quoted => self.depth += 1,
            '}' if !self.quoted => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
