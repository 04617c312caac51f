//! Passes on a call's arguments as the model writes them, once the call has named its tool.

use serde_json::Value;

use super::{Delta, END_CALL, END_KEY, END_VALUE, KEY, VALUE, calls};

/// Where JSON text stands: inside how many braces, and whether inside a string.
#[derive(Clone, Copy, Default)]
pub(super) struct Nesting {
    pub depth: usize,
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

/// The rest of a call whose arguments have had their opening brace.
#[derive(Clone)]
pub(super) struct Arguments {
    stage: Stage,
    /// Text that is, or may be, part of a marker, a key or a value that is not a string.
    held: String,
    /// Whether the call ends with `</tool_call>`.
    is_marked: bool,
    has_pair: bool,
}

#[derive(Clone)]
enum Stage {
    Json(Nesting),
    /// What follows the arguments in the call's own object.
    AfterJson(Nesting),
    BeforeEnd,
    BetweenPairs,
    Key,
    BeforeValue(String),
    /// A value that can only be a string, and so need not wait for its end.
    Text,
    Value(String),
}

impl Arguments {
    /// `nesting` is that of the call's object, just inside the arguments.
    pub fn json(nesting: Nesting, is_marked: bool) -> Arguments {
        Arguments { stage: Stage::Json(nesting), held: String::new(), is_marked, has_pair: false }
    }

    /// Just after the first `<arg_key>`.
    pub fn tagged() -> Arguments {
        Arguments { stage: Stage::Key, held: String::new(), is_marked: true, has_pair: false }
    }

    /// When the call is over, returns the text that turned out to be no part of it. `properties`
    /// are those of the tool's schema.
    pub fn push(&mut self, next: char, properties: &Value, out: &mut Delta) -> Option<String> {
        match &mut self.stage {
            // No JSON has this outside a string, so the model has left some braces open.
            Stage::Json(at) | Stage::AfterJson(at) if next == '<' && !at.quoted => {
                (self.stage, self.held) = (Stage::BeforeEnd, next.into());
            }
            Stage::Json(nesting) => {
                out.arguments().push(next);
                nesting.push(next);
                if nesting.depth == 1 {
                    self.stage = Stage::AfterJson(*nesting);
                }
            }
            Stage::AfterJson(nesting) => {
                nesting.push(next);
                match nesting.depth {
                    0 if self.is_marked => self.stage = Stage::BeforeEnd,
                    0 => return Some(String::new()),
                    _ => {}
                }
            }
            Stage::BeforeEnd => return self.expect(next, &[END_CALL], properties, out),
            Stage::BetweenPairs => return self.expect(next, &[KEY, END_CALL], properties, out),
            Stage::BeforeValue(_) => return self.expect(next, &[VALUE], properties, out),
            Stage::Key => {
                self.held.push(next);
                let key = self.held.strip_suffix(END_KEY)?.trim().to_owned();
                let comma = if std::mem::replace(&mut self.has_pair, true) { ", " } else { "" };
                out.arguments().push_str(&format!("{comma}{}: ", Value::from(&*key)));
                self.enter(Stage::BeforeValue(key));
            }
            Stage::Value(key) => {
                self.held.push(next);
                let value = calls::typed(self.held.strip_suffix(END_VALUE)?, &properties[&*key]);
                out.arguments().push_str(&value);
                self.enter(Stage::BetweenPairs);
            }
            Stage::Text => {
                self.held.push(next);
                let start =
                    self.held.rfind('<').filter(|&at| END_VALUE.starts_with(&self.held[at..]));
                let text: String = self.held.drain(..start.unwrap_or(self.held.len())).collect();
                out.arguments().push_str(&escaped(&text));
                if self.held == END_VALUE {
                    out.arguments().push('"');
                    self.enter(Stage::BetweenPairs);
                }
            }
        }
        None
    }

    /// The reply has ended inside the call. Its arguments stay as far as they got.
    pub fn finish(&mut self, out: &mut Delta) {
        match self.stage {
            Stage::Text => out.arguments().push_str(&escaped(&self.held)),
            Stage::Key | Stage::Value(_) => out.arguments().push_str(&self.held),
            _ => {}
        }
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.held.clear();
    }

    /// Reads white space and then one of `markers`. Anything else ends the call.
    fn expect(
        &mut self,
        next: char,
        markers: &[&str],
        properties: &Value,
        out: &mut Delta,
    ) -> Option<String> {
        if self.held.is_empty() && next.is_whitespace() {
            return None;
        }
        self.held.push(next);
        if !markers.contains(&&*self.held) {
            let may_follow = markers.iter().any(|marker| marker.starts_with(&self.held));
            return (!may_follow).then(|| std::mem::take(&mut self.held));
        }
        let stage = match &mut self.stage {
            Stage::BeforeValue(key) if calls::is_only_text(&properties[&*key]) => {
                out.arguments().push('"');
                Stage::Text
            }
            Stage::BeforeValue(key) => Stage::Value(std::mem::take(key)),
            Stage::BetweenPairs if self.held == KEY => Stage::Key,
            Stage::BetweenPairs => {
                out.arguments().push('}');
                return Some(String::new());
            }
            _ => return Some(String::new()),
        };
        self.enter(stage);
        None
    }
}

/// As it stands inside a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}
