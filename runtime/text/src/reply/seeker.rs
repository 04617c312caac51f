//! Finds patterns in a stream of characters.

use crate::format::{Fit, Pattern};

/// The characters that a stage has yet to read. It can put back what it has read.
#[derive(Clone, Default)]
pub(super) struct Unread(Vec<char>);

impl Unread {
    pub fn put(&mut self, text: &str) {
        self.0.extend(text.chars().rev());
    }

    pub fn put_char(&mut self, next: char) {
        self.0.push(next);
    }

    pub fn take(&mut self) -> Option<char> {
        self.0.pop()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// Passes text on, holding back white space and whatever may be the start of a pattern.
#[derive(Clone, Default)]
pub(super) struct Seeker {
    pub space: String,
    pub held: String,
}

pub(super) struct Found<T> {
    pub meaning: T,
    /// The name or the key in it.
    pub word: String,
    /// All of its text, with the white space before it.
    pub text: String,
}

impl Seeker {
    /// Of the patterns that fit, the first wins, so it waits for any earlier one that still may.
    /// What it has held and must look at again goes back to `unread`.
    pub fn push<'a, T>(
        &mut self,
        next: char,
        patterns: impl IntoIterator<Item = (&'a Pattern, T)>,
        unread: &mut Unread,
        out: &mut String,
    ) -> Option<Found<T>> {
        if self.held.is_empty() && next.is_whitespace() {
            self.space.push(next);
            return None;
        }
        self.held.push(next);
        for (pattern, meaning) in patterns {
            match pattern.fit(&self.held) {
                Fit::No => {}
                Fit::Partly => return None,
                Fit::Whole { word, rest } => {
                    let word = word.to_owned();
                    unread.put(rest);
                    self.held.truncate(self.held.len() - rest.len());
                    return Some(Found { meaning, word, text: self.take() });
                }
            }
        }
        let (first, rest) = self.held.split_at(self.held.ceil_char_boundary(1));
        out.extend([&*self.space, first]);
        unread.put(rest);
        self.space.clear();
        self.held.clear();
        None
    }

    /// All that it holds.
    pub fn take(&mut self) -> String {
        let Seeker { space, held } = std::mem::take(self);
        space + &held
    }
}
