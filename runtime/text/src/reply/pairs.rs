//! Reads a body that is a list of keys and values, and writes it as a JSON object.

use serde_json::Value;

use super::calls::Step;
use super::json::Nesting;
use super::seeker::{Seeker, Unread};
use super::syntax::PairSyntax;
use super::values;
use crate::branches::{ALL, ARRAY, OBJECT, Reading, STRING, Walk};
use crate::seal;

#[derive(Clone, Default)]
pub(super) struct Pairs {
    has_pair: bool,
    /// Looks for what comes between values.
    seeker: Seeker,
    value: Option<Open>,
}

/// A value that has begun. One that can only be a string need not wait for its end.
#[derive(Clone)]
struct Open {
    reading: Reading,
    held: String,
    is_fresh: bool,
    nesting: Nesting,
}

enum Sought {
    Head,
    TextHead,
    Close,
}

impl Pairs {
    /// `schema` is the tool's.
    pub fn push(
        &mut self,
        next: char,
        syntax: &PairSyntax,
        schema: &Value,
        unread: &mut Unread,
        out: &mut String,
    ) -> Step {
        if let Some(value) = &mut self.value {
            if value.push(next, syntax, out) {
                self.value = None;
            }
            return Step::More;
        }
        let text_head = syntax.text_head.iter().map(|head| (head, Sought::TextHead));
        let patterns =
            text_head.chain([(&syntax.head, Sought::Head), (&syntax.close, Sought::Close)]);
        let mut stray = String::new();
        let Some(found) = self.seeker.push(next, patterns, unread, &mut stray) else {
            unread.put(&stray);
            return if stray.is_empty() { Step::More } else { Step::Broken };
        };
        let only = |kinds| Reading { kinds, texts: Vec::new() };
        let reading = match found.meaning {
            Sought::Close => {
                out.push_str(if self.has_pair { "}" } else { "{}" });
                return Step::Whole;
            }
            Sought::TextHead => only(STRING),
            Sought::Head if syntax.text_head.is_some() => only(ALL & !STRING),
            Sought::Head => Walk::new(schema).argument(Some(&seal::unescape(&found.word))),
        };
        let lead = if std::mem::replace(&mut self.has_pair, true) { ", " } else { "{" };
        let quote = if reading.kinds == STRING { "\"" } else { "" };
        out.extend([lead, &values::quoted(&found.word), ": ", quote]);
        let (held, nesting) = Default::default();
        self.value = Some(Open { reading, held, is_fresh: true, nesting });
        Step::More
    }

    /// The end of the arguments, if the reply ends here.
    pub fn held(self) -> String {
        match self.value {
            Some(value) if value.reading.kinds == STRING => values::escaped(&value.held),
            Some(value) => value.held,
            None => self.seeker.held,
        }
    }
}

impl Open {
    /// True when it has ended.
    fn push(&mut self, next: char, syntax: &PairSyntax, out: &mut String) -> bool {
        if std::mem::take(&mut self.is_fresh) && syntax.pad.starts_with(next) {
            return false;
        }
        self.held.push(next);
        if self.reading.kinds == STRING {
            return values::release(&mut self.held, syntax.pad, &syntax.end, out);
        }
        self.nesting.push(next);
        let Some(text) = self.held.strip_suffix(&*syntax.end) else { return false };
        // A string inside JSON may spell the marker, but cannot break its line.
        let is_json = self.reading.kinds != ALL
            && values::kind_by_start(text) & self.reading.kinds & (ARRAY | OBJECT) != 0;
        let is_spelt = !syntax.end.contains(seal::SEAL) && !text.ends_with('\n');
        if is_json && is_spelt && self.nesting.quoted {
            return false;
        }
        out.push_str(&values::typed(text.strip_suffix(syntax.pad).unwrap_or(text), &self.reading));
        true
    }
}
