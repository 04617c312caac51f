//! Reads a body that is JSON. The arguments keep the model's own spelling, digits included.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::calls::Step;
use super::seeker::Unread;
use super::{ToolCall, values};
use crate::seal::SEAL;

/// Where JSON text stands: inside how many braces, and whether inside a string.
#[derive(Clone, Copy, Default)]
pub(super) struct Nesting {
    depth: usize,
    pub quoted: bool,
    escaped: bool,
}

impl Nesting {
    pub fn push(&mut self, next: char) {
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

#[derive(Clone)]
pub(super) struct Json {
    nesting: Nesting,
    stage: Stage,
}

#[derive(Clone)]
enum Stage {
    /// The call's own object. Only the first object inside it is tried as its arguments.
    Head { text: String, has_tried: bool },
    /// They end when this many braces are open.
    Arguments(usize),
    /// What follows the arguments in the call's own object.
    Rest,
}

impl Json {
    /// `{"name": …, "arguments": {…}}`
    pub fn of_call() -> Json {
        let stage = Stage::Head { text: String::new(), has_tried: false };
        Json { nesting: Nesting::default(), stage }
    }

    pub fn of_arguments() -> Json {
        Json { nesting: Nesting::default(), stage: Stage::Arguments(0) }
    }

    pub fn push(&mut self, next: char, unread: &mut Unread, call: &mut ToolCall) -> Step {
        let has_begun = self.nesting.depth > 0;
        if !has_begun && next.is_whitespace() {
            return Step::More;
        }
        // A marker starts here, so the model has left some braces open.
        let is_marker = next == SEAL || (matches!(next, '<' | '`') && !self.nesting.quoted);
        if is_marker || (!has_begun && next != '{') {
            unread.put_char(next);
            return Step::Broken;
        }
        self.nesting.push(next);
        let depth = self.nesting.depth;
        match &mut self.stage {
            Stage::Head { text, has_tried } => {
                text.push(next);
                if depth == 0 {
                    let Some(whole) = whole(text) else { return Step::Broken };
                    *call = whole;
                } else if depth == 2
                    && !std::mem::replace(has_tried, true)
                    && let Some(name) = name_before_arguments(text)
                {
                    *call = ToolCall { name, arguments: "{".into() };
                    self.stage = Stage::Arguments(1);
                }
            }
            Stage::Arguments(around) => {
                call.arguments.push(next);
                if depth == *around {
                    self.stage = Stage::Rest;
                }
            }
            Stage::Rest => {}
        }
        if depth == 0 { Step::Whole } else { Step::More }
    }
}

fn whole(text: &str) -> Option<ToolCall> {
    #[derive(Deserialize)]
    struct Call<'a> {
        name: String,
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }

    let call: Call = serde_json::from_str(text).ok()?;
    let written = call.arguments.map_or("{}", RawValue::get);
    // Some models write the object inside a string, as OpenAI's replies do.
    let arguments: String = serde_json::from_str(written).unwrap_or_else(|_| written.to_owned());
    let is_object = arguments.trim_start().starts_with('{') && values::is_json(&arguments);
    (is_object && !call.name.is_empty()).then_some(ToolCall { name: call.name, arguments })
}

/// The name in a call that has got as far as the opening brace of its arguments.
fn name_before_arguments(head: &str) -> Option<String> {
    let call = whole(&format!("{head} }}}}"))?;
    (call.arguments == "{ }").then_some(call.name)
}
