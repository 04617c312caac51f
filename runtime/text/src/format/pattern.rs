//! The notation in which formats are described.
//!
//! A pattern is text with slots, such as `<function={name}>\n`. A grammar asks for its white space
//! exactly. The parser takes any, or none, there and after each marker.

use crate::seal::SEAL;

/// The most bytes that `{any}` stands for.
const ANY_BYTES: usize = 64;

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Piece {
    Text(String),
    Space(String),
    /// `{space}`: a space, a line break or nothing, as the model likes.
    Gap,
    /// `{name}`: a tool's name.
    Name,
    /// `{key}`: an argument's name.
    Key,
    /// `{index}`: a number, which means nothing to a client.
    Index,
    /// `{id}`: a word, which means nothing to a client.
    Id,
    /// `{any}`: a little text on one line. Only the parser has a use for it.
    Any,
}

const SLOTS: [(&str, Piece); 6] = [
    ("{space}", Piece::Gap),
    ("{name}", Piece::Name),
    ("{key}", Piece::Key),
    ("{index}", Piece::Index),
    ("{id}", Piece::Id),
    ("{any}", Piece::Any),
];

/// How a text's start compares with a pattern.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fit<'a> {
    No,
    /// More text will tell.
    Partly,
    /// `word` is the name or the key.
    Whole {
        word: &'a str,
        rest: &'a str,
    },
}

#[derive(Clone)]
pub(crate) struct Pattern(pub Vec<Piece>);

impl Pattern {
    /// The most bytes that the parser holds back for the sake of one pattern.
    pub const LONGEST: usize = 512;

    pub fn new(mut notation: &str) -> Pattern {
        let mut pieces = Vec::new();
        while let Some(next) = notation.chars().next() {
            if let Some((word, slot)) = SLOTS.iter().find(|(word, _)| notation.starts_with(word)) {
                pieces.push(slot.clone());
                notation = &notation[word.len()..];
                continue;
            }
            match (pieces.last_mut(), next.is_ascii_whitespace()) {
                (Some(Piece::Space(text)), true) => text.push(next),
                (Some(Piece::Text(text)), false) if !text.ends_with(['>', ']']) => text.push(next),
                (_, true) => pieces.push(Piece::Space(next.into())),
                (_, false) => pieces.push(Piece::Text(next.into())),
            }
            notation = &notation[next.len_utf8()..];
        }
        Pattern(pieces)
    }

    /// The same, with each stretch of text changed.
    pub fn with_texts(mut self, mut change: impl FnMut(&str) -> String) -> Pattern {
        for piece in &mut self.0 {
            if let Piece::Text(text) = piece {
                *text = change(text);
            }
        }
        self
    }

    pub fn is_blank(&self) -> bool {
        self.0.iter().all(|piece| matches!(piece, Piece::Space(_) | Piece::Gap))
    }

    /// Its first marker. A text without that has no match.
    pub fn anchor(&self) -> Option<&str> {
        self.0.iter().find_map(|piece| match piece {
            Piece::Text(text) if text.contains(['<', '[']) => Some(text.as_str()),
            _ => None,
        })
    }

    /// A text that fits, for the call with this number.
    pub fn filled(&self, word: &str, number: usize) -> String {
        let mut filled = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) | Piece::Space(text) => filled.push_str(text),
                Piece::Name | Piece::Key => filled.push_str(word),
                Piece::Index => filled.push_str(&number.to_string()),
                Piece::Id => filled.push_str(&format!("{number:09}")),
                Piece::Gap | Piece::Any => {}
            }
        }
        filled
    }

    pub fn fit<'a>(&self, text: &'a str) -> Fit<'a> {
        match fit(&self.0, text, "") {
            Fit::Partly if text.len() >= Pattern::LONGEST => Fit::No,
            fit => fit,
        }
    }
}

fn fit<'a>(pieces: &[Piece], text: &'a str, word: &'a str) -> Fit<'a> {
    let Some((piece, later)) = pieces.split_first() else { return Fit::Whole { word, rest: text } };
    let ahead = text.trim_ascii_start();
    let ending_at = |end: usize| {
        let (taken, rest) = ahead.split_at(end);
        let is_word = matches!(piece, Piece::Name | Piece::Key);
        fit(later, rest, if is_word { taken.trim_ascii_end() } else { word })
    };
    match piece {
        Piece::Space(_) | Piece::Gap => fit(later, text, word),
        Piece::Text(own) if ahead.starts_with(own) => ending_at(own.len()),
        Piece::Text(own) if own.starts_with(ahead) => Fit::Partly,
        Piece::Text(_) => Fit::No,
        // As long as it can be.
        Piece::Name | Piece::Id | Piece::Index => {
            let ends = |next: char| match piece {
                Piece::Index => !next.is_ascii_digit(),
                _ => next.is_whitespace() || next == SEAL || "<>[]{}\"'`=".contains(next),
            };
            let Some(longest) = ahead.find(ends) else { return Fit::Partly };
            let ends = (1..=longest).rev().filter(|&end| ahead.is_char_boundary(end));
            ends.map(ending_at).find(|fit| *fit != Fit::No).unwrap_or(Fit::No)
        }
        // Up to the first place where the next piece fits.
        Piece::Key | Piece::Any => {
            let bound = &later[..later.len().min(1)];
            for (end, next) in ahead.char_indices() {
                if fit(bound, &ahead[end..], "") != Fit::No {
                    return ending_at(end);
                }
                if next == '\n' || (*piece == Piece::Any && end >= ANY_BYTES) {
                    return Fit::No;
                }
            }
            Fit::Partly
        }
    }
}
