//! Separates reasoning from the answer.

use super::seeker::{Seeker, Unread};
use super::{Delta, Syntax, Thinking};
use crate::seal::SEAL;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    /// Nothing but white space, and perhaps part of the opening marker, so far.
    Undecided,
    Reasoning,
    /// A call has ended the reasoning, whose closing marker may still come.
    Interrupted,
    #[default]
    Answer,
}

#[derive(Clone, Default)]
pub(super) struct Splitter {
    place: Place,
    follows_marker: bool,
    has_answered: bool,
    seeker: Seeker,
    unread: Unread,
}

impl Splitter {
    pub fn new(thinking: Thinking) -> Splitter {
        let place = match thinking {
            Thinking::No => Place::Answer,
            Thinking::Maybe => Place::Undecided,
            Thinking::Yes => Place::Reasoning,
        };
        Splitter { place, follows_marker: thinking == Thinking::Yes, ..Splitter::default() }
    }

    pub fn is_reasoning(&self) -> bool {
        self.place == Place::Reasoning
    }

    /// Whether the next character could be the answer's first.
    pub fn awaits_answer(&self) -> bool {
        !self.is_reasoning() && !self.has_answered && self.seeker.held.is_empty()
    }

    pub fn push(&mut self, text: &str, syntax: &Syntax, out: &mut Delta) {
        self.unread.put(text);
        while let Some(next) = self.unread.take() {
            self.follows_marker &= next.is_whitespace();
            if !self.follows_marker {
                self.read(next, syntax, out);
            }
        }
    }

    /// A call has begun.
    pub fn interrupt(&mut self, out: &mut Delta) {
        self.finish(out);
        self.place = match self.place {
            Place::Reasoning | Place::Interrupted => Place::Interrupted,
            Place::Undecided | Place::Answer => Place::Answer,
        };
    }

    pub fn finish(&mut self, out: &mut Delta) {
        // After a special token, it is a header that was cut short.
        let is_header = self.seeker.held.starts_with(SEAL);
        let held = self.seeker.take();
        if !is_header {
            self.text_in(out).push_str(&held);
        }
    }

    fn read(&mut self, next: char, syntax: &Syntax, out: &mut Delta) {
        let (opens, closes): (&[_], &[_]) = match self.place {
            _ if syntax.recurs => (&syntax.opens, &syntax.closes),
            Place::Undecided => (&syntax.opens, &[]),
            Place::Reasoning | Place::Interrupted => (&[], &syntax.closes),
            Place::Answer => {
                self.has_answered |= !next.is_whitespace();
                return out.content.push(next);
            }
        };
        let opens = opens.iter().map(|open| (open, Place::Reasoning));
        let patterns = opens.chain(closes.iter().map(|close| (close, Place::Answer)));
        let text = self.text_in(out);
        let before = text.len();
        if let Some(found) = self.seeker.push(next, patterns, &mut self.unread, text) {
            (self.place, self.follows_marker) = (found.meaning, true);
        } else if text.len() > before && !self.is_reasoning() {
            self.has_answered = true;
            if self.place == Place::Undecided {
                self.place = Place::Answer;
            }
        }
    }

    fn text_in<'a>(&self, out: &'a mut Delta) -> &'a mut String {
        if self.is_reasoning() { &mut out.reasoning } else { &mut out.content }
    }
}
