//! The levels of `reasoning_effort` that a template tells apart.
//!
//! Templates differ in which they know, and most take any other word as their highest. So each is
//! tried at start-up.

use super::Template;
use crate::Chat;
use crate::redact::Redactor;

/// From least to most.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

impl Template {
    /// Whether it knows each of [`EFFORTS`]. Its default renders as an unknown word does, but is
    /// named in its source. No level counts that is not among those that the model was `trained` on.
    pub(super) fn find_efforts(&self, trained: Option<&[&str]>) -> [bool; EFFORTS.len()] {
        let render = |effort: &str| {
            let mut chat = Chat::user("Hi");
            chat.variables.insert("reasoning_effort".into(), effort.into());
            self.render(&chat, &Redactor::default()).ok()
        };
        let (is_read, unknown) = (self.source.contains("reasoning_effort"), render("unknown"));
        EFFORTS.map(|effort| {
            let own = render(effort);
            let is_trained = trained.is_none_or(|levels| levels.contains(&effort));
            is_read && is_trained && own.is_some() && (own != unknown || self.quotes(effort))
        })
    }

    pub(super) fn quotes(&self, word: &str) -> bool {
        [format!("'{word}'"), format!("\"{word}\"")].iter().any(|it| self.source.contains(it))
    }

    /// The known level nearest to `asked`, and the higher of two. Only `none` leads to `none`.
    pub fn effort<'a>(&self, asked: &'a str) -> Option<&'a str> {
        let Some(place) = EFFORTS.iter().position(|effort| *effort == asked) else {
            return (self.source.contains("reasoning_effort") && self.quotes(asked))
                .then_some(asked);
        };
        let known = (place.min(1)..EFFORTS.len()).rev().filter(|&level| self.efforts[level]);
        known.min_by_key(|level| level.abs_diff(place)).map(|level| EFFORTS[level])
    }
}
