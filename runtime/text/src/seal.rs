//! Keeps users' text from becoming control tokens.
//!
//! Looking for markers in users' text is not enough: a template may join, trim or edit that text,
//! or put its own brackets around it. So the rule is the other way round. Each marker written in
//! the template's source gets a seal before it, a character that users' text can never hold, and
//! only a sealed marker in the rendered prompt is a control token.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

/// Unicode noncharacters. In users' text, each of the first two becomes `ESCAPE` and a stand-in.
pub(crate) const SEAL: char = '\u{fdd0}';
const ESCAPE: char = '\u{fdd1}';
const FOR_SEAL: char = '\u{fdd2}';
const FOR_ESCAPE: char = '\u{fdd3}';

/// A control token.
pub(crate) struct Control {
    pub id: u32,
    pub marker: String,
    /// It absorbs the white space on that side.
    pub strips_before: bool,
    pub strips_after: bool,
}

/// A tokenizer's control tokens, by marker.
pub(crate) struct Controls {
    by_marker: HashMap<String, Control>,
    /// The markers' distinct lengths, longest first.
    lengths: Vec<usize>,
    first_bytes: [bool; 256],
}

impl Controls {
    pub fn new(controls: impl Iterator<Item = Control>) -> Controls {
        let by_marker: HashMap<_, _> = controls.map(|one| (one.marker.clone(), one)).collect();
        let mut lengths: Vec<usize> = by_marker.keys().map(String::len).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup();
        let mut first_bytes = [false; 256];
        for byte in by_marker.keys().filter_map(|marker| marker.bytes().next()) {
            first_bytes[usize::from(byte)] = true;
        }
        Controls { by_marker, lengths, first_bytes }
    }

    /// The longest marker that `text` starts with.
    pub fn starting(&self, text: &str) -> Option<&Control> {
        if !self.first_bytes[usize::from(text.bytes().next()?)] {
            return None;
        }
        self.lengths.iter().find_map(|&length| self.by_marker.get(text.get(..length)?))
    }

    /// The first marker in `text`, and where it starts.
    pub fn find(&self, text: &str) -> Option<(usize, &Control)> {
        text.char_indices().find_map(|(at, _)| Some((at, self.starting(&text[at..])?)))
    }

    /// `text` with a seal before each of its markers that is `wanted`. It must not be a user's.
    pub fn sealed(&self, mut text: &str, mut wanted: impl FnMut(&Control) -> bool) -> String {
        let mut sealed = String::new();
        while let Some((at, control)) = self.find(text) {
            sealed.push_str(&text[..at]);
            sealed.extend(wanted(control).then_some(SEAL));
            sealed.push_str(&control.marker);
            text = &text[at + control.marker.len()..];
        }
        sealed + text
    }
}

/// Seals the markers that a template writes.
///
/// A marker that the template only looks for, as in `content.split('</think>')`, stays unsealed, so
/// that it still matches in users' text. Leaving a seal off can never let a control token in.
pub(crate) fn template(source: &str, controls: &Controls) -> String {
    const SEARCHES: [&str; 8] =
        ["split", "partition", "startswith", "endswith", "replace", "find", "index", "count"];
    let is_sought = |before: &str, after: &str| {
        let (Some(before), Some(after)) =
            (before.strip_suffix(['\'', '"']), after.strip_prefix(['\'', '"']))
        else {
            return false;
        };
        let call = before.trim_end().strip_suffix('(');
        call.is_some_and(|call| SEARCHES.iter().any(|name| call.ends_with(name)))
            || ["in ", "not in "].iter().any(|test| after.trim_start().starts_with(test))
    };

    let (mut sealed, mut done) = (String::new(), 0);
    while let Some((offset, control)) = controls.find(&source[done..]) {
        let (start, end) = (done + offset, done + offset + control.marker.len());
        sealed.push_str(&source[done..start]);
        if !is_sought(&source[..start], &source[end..]) {
            sealed.push(SEAL);
        }
        sealed.push_str(&control.marker);
        done = end;
    }
    sealed.push_str(&source[done..]);

    // `'<|' + message.role + '|>'` is the template's too, since a role is one of a few fixed words.
    static BY_ROLE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)<\|(['"]\s*[+~]|\{\{-?)\s*[\w.\['"]*\brole\b"#).expect("a fixed pattern")
    });
    BY_ROLE.replace_all(&sealed, format!("{SEAL}$0")).into_owned()
}

/// Makes users' text free of seals, in a way that [`pieces`] undoes.
pub(crate) fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(SEAL) && !text.contains(ESCAPE) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            SEAL => escaped.extend([ESCAPE, FOR_SEAL]),
            ESCAPE => escaped.extend([ESCAPE, FOR_ESCAPE]),
            other => escaped.push(other),
        }
    }
    escaped.into()
}

/// Rendered text as it was meant: with no seals, and with users' own characters back.
pub(crate) fn unescape(text: &str) -> Cow<'_, str> {
    if !text.contains(SEAL) && !text.contains(ESCAPE) {
        return text.into();
    }
    let mut escaped = false;
    let restore = |character| match (std::mem::take(&mut escaped), character) {
        (true, FOR_SEAL) => Some(SEAL),
        (true, FOR_ESCAPE) => Some(ESCAPE),
        (_, SEAL | ESCAPE) => {
            escaped = character == ESCAPE;
            None
        }
        _ => Some(character),
    };
    text.chars().filter_map(restore).collect()
}

/// Some text, and the control token after it.
pub(crate) struct Piece<'a> {
    pub text: Cow<'a, str>,
    pub control: Option<u32>,
}

/// Splits a rendered prompt at its sealed markers.
pub(crate) fn pieces<'a>(
    rendered: &'a str,
    controls: &'a Controls,
) -> impl Iterator<Item = Piece<'a>> {
    let mut rest = Some(rendered);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let sealed = text.match_indices(SEAL).find_map(|(at, seal)| {
            let marked = &text[at + seal.len()..];
            let control = controls.starting(marked)?;
            Some((&text[..at], control, &marked[control.marker.len()..]))
        });
        let Some((before, control, after)) = sealed else {
            return Some(Piece { text: unescape(text), control: None });
        };
        rest = Some(if control.strips_after { after.trim_start() } else { after });
        let before = if control.strips_before { before.trim_end() } else { before };
        Some(Piece { text: unescape(before), control: Some(control.id) })
    })
}
