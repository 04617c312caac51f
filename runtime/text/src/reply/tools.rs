//! Finds where tool calls start and end.

use std::sync::Arc;

use super::arguments::{Arguments, Nesting};
use super::seeker::Seeker;
use super::{CALL, Delta, END_CALL, END_VALUE, KEY, ToolCall, ToolFormat, VALUE, calls};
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
    /// In a call to the tool with this index, whose beginning has been passed on.
    Begun(usize, Arguments),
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
                let opens_arguments = body.push(next);
                let ended = match self.format {
                    ToolFormat::Llama => body.nesting.depth == 0,
                    _ => !body.nesting.quoted && body.text.ends_with(END_CALL),
                };
                if ended {
                    self.close(out);
                } else if opens_arguments && let Some(begun) = self.begin(out) {
                    self.state = begun;
                }
            }
            State::Begun(tool, arguments) => {
                let properties = &self.tools[*tool].parameters()["properties"];
                if let Some(rest) = arguments.push(next, properties, out) {
                    self.called();
                    rest.chars().for_each(|next| self.push(next, out));
                }
            }
        }
    }

    pub fn finish(&mut self, out: &mut Delta) {
        match &mut self.state {
            State::Call { .. } => self.close(out),
            State::Begun(_, arguments) => arguments.finish(out),
            State::Seeking(seeker) if !(self.has_called && seeker.holds_only_space()) => {
                seeker.flush(&mut out.content);
            }
            State::Expecting(held) if !self.has_called => out.content.push_str(held),
            _ => {}
        }
        self.state = State::Over;
    }

    /// Passes on the beginning of a call, if it names a tool. Any other waits for its end.
    fn begin(&self, out: &mut Delta) -> Option<State> {
        let State::Call { body, .. } = &self.state else { return None };
        let (name, arguments) = match (body.is_json?, self.format) {
            (true, format) => {
                let arguments = Arguments::json(body.nesting, format != ToolFormat::Llama);
                (calls::json_head(&body.text)?, arguments)
            }
            (false, ToolFormat::Glm) => {
                (body.text.strip_suffix(KEY)?.trim().to_owned(), Arguments::tagged())
            }
            (false, _) => return None,
        };
        let tool = self.tools.iter().position(|tool| tool.name == name)?;
        out.calls.push(ToolCall { name, arguments: "{".into() });
        Some(State::Begun(tool, arguments))
    }

    fn called(&mut self) {
        self.has_called = true;
        self.state = if self.parallel { State::outside(self.format) } else { State::Over };
    }

    fn close(&mut self, out: &mut Delta) {
        let outside = State::outside(self.format);
        let State::Call { opening, body } = std::mem::replace(&mut self.state, outside) else {
            return;
        };
        match self.read(&body) {
            Some(call) => {
                out.calls.push(call);
                self.called();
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
    nesting: Nesting,
    has_opened: bool,
}

impl Body {
    /// True for the one character with which the arguments may open.
    fn push(&mut self, next: char) -> bool {
        self.text.push(next);
        if !next.is_whitespace() {
            self.is_json.get_or_insert(next == '{');
        }
        let opens = if self.is_json == Some(true) {
            self.nesting.push(next);
            self.nesting.depth == 2
        } else {
            let quoted = &mut self.nesting.quoted;
            *quoted ^= self.text.ends_with(if *quoted { END_VALUE } else { VALUE });
            self.text.ends_with(KEY)
        };
        opens && !std::mem::replace(&mut self.has_opened, true)
    }
}
