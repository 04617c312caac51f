//! Finds identifiers in a reply that its prompt does not hold.
//!
//! A prompt is read once, for a hash of each of its identifiers. A reply is read in overlapping
//! stretches as it grows. So neither's text is kept, and the work is linear in both.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use regex::Regex;

use crate::{LoadError, redact};

/// A reply is read when this much of it waits. No identifier needs more than `OVERLAP` to be known.
const STRETCH: usize = 1_024;
const OVERLAP: usize = 384;
/// What is compared: the start of a key, and the end of a number, since its prefixes vary.
const KEY_CHARACTERS: usize = 96;
const PHONE_DIGITS: usize = 7;

/// The kinds of identifier that a deployment watches for.
pub struct Tripwire {
    patterns: Vec<(Regex, &'static str)>,
    /// Whatever in a prompt a reply might write as a phone number.
    numbers: Regex,
    hasher: RandomState,
}

/// The identifiers of one prompt, as sorted hashes.
pub struct Known(Box<[u64]>);

/// One reply so far.
#[derive(Default)]
pub struct Wire {
    unread: Vec<u8>,
    tripped: Vec<&'static str>,
}

impl Tripwire {
    /// `None` if there are no kinds. They are those that `redact` has.
    pub fn new(kinds: &[&str]) -> Result<Option<Tripwire>, LoadError> {
        let patterns = redact::patterns("watch", kinds)?.into_iter();
        let patterns: Vec<_> = patterns.map(|(regex, kind, _)| (regex, kind)).collect();
        let numbers = Regex::new("[0-9]([ .()/-]{0,2}[0-9]){6,}");
        let numbers = numbers.map_err(|error| LoadError::new("watch", error))?;
        let hasher = RandomState::new();
        Ok((!patterns.is_empty()).then_some(Tripwire { patterns, numbers, hasher }))
    }

    /// Reads a prompt's bytes.
    pub fn learn(&self, prompt: &[u8]) -> Known {
        let text = plain(prompt);
        let numbers = self.numbers.find_iter(&text).map(|found| (found.range(), "phone"));
        let found = self.find(&text).into_iter().chain(numbers);
        let mut hashes: Vec<_> = found.map(|(at, kind)| self.hash(kind, &text[at])).collect();
        hashes.sort_unstable();
        hashes.dedup();
        Known(hashes.into())
    }

    /// In the order of the text. As in `redact`, what one pattern has taken no later one sees.
    fn find(&self, text: &str) -> Vec<(Range<usize>, &'static str)> {
        let (mut text, mut all) = (text.to_owned(), Vec::new());
        for (regex, kind) in &self.patterns {
            let blank = |found: &regex::Captures| {
                all.push((found.get_match().range(), *kind));
                "\0".repeat(found.get_match().len())
            };
            text = regex.replace_all(&text, blank).into_owned();
        }
        all.sort_unstable_by_key(|(at, _)| at.start);
        all
    }

    /// Of the part that stays the same when a model copies an identifier in its own style.
    fn hash(&self, kind: &str, found: &str) -> u64 {
        let essence: String = match kind {
            "phone" => {
                found.chars().rev().filter(char::is_ascii_digit).take(PHONE_DIGITS).collect()
            }
            "email" => {
                // A reply that reaches its length may end anywhere after the domain's first dot.
                let (name, domain) = found.split_once('@').unwrap_or_default();
                let name = name.trim_start_matches(|letter: char| !letter.is_alphanumeric());
                format!("{name}@{}", domain.split('.').next().unwrap_or_default()).to_lowercase()
            }
            _ => {
                let key = found.trim_start_matches("Bearer ").trim_start_matches("bearer ");
                key.chars().filter(char::is_ascii_alphanumeric).take(KEY_CHARACTERS).collect()
            }
        };
        self.hasher.hash_one((kind, essence))
    }
}

/// The same bytes as text of the same length, with blanks for those that are no character's, and
/// for JSON's escapes of white space, whose letters would join what follows them.
fn plain(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| ' '));
    }
    [r"\n", r"\r", r"\t"].iter().fold(text, |text, escape| text.replace(escape, "\n\n"))
}

impl Known {
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}

impl Wire {
    /// About the most that one holds.
    pub const BYTES: usize = 2 * STRETCH;

    pub fn push(&mut self, bytes: &[u8], tripwire: &Tripwire, known: &Known) {
        self.unread.extend_from_slice(bytes);
        if self.unread.len() >= STRETCH {
            let latest = self.unread.len() - OVERLAP;
            let space = self.unread[OVERLAP..latest].iter().rposition(u8::is_ascii_whitespace);
            self.read(space.map_or(latest, |at| OVERLAP + at), tripwire, known);
        }
    }

    /// The kinds of which the reply held one that `known` lacks.
    pub fn finish(mut self, tripwire: &Tripwire, known: &Known) -> Vec<&'static str> {
        self.read(self.unread.len(), tripwire, known);
        self.tripped
    }

    /// Judges the identifiers that start before `end`, and forgets the text up to the last's end.
    fn read(&mut self, mut end: usize, tripwire: &Tripwire, known: &Known) {
        let text = plain(&self.unread);
        for (at, kind) in tripwire.find(&text) {
            if at.start >= end {
                break;
            }
            end = end.max(at.end);
            let is_known = known.0.binary_search(&tripwire.hash(kind, &text[at])).is_ok();
            if !is_known && !self.tripped.contains(&kind) {
                self.tripped.push(kind);
            }
        }
        self.unread.drain(..end);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;

    const KEY: &str = "sk-a1B2a1B2a1B2a1B2a1B2";
    static ALL: LazyLock<Tripwire> =
        LazyLock::new(|| Tripwire::new(&["email", "phone", "api_key"]).unwrap().unwrap());

    fn tripped(prompt: &str, reply: &str) -> Vec<&'static str> {
        let (known, mut wire) = (ALL.learn(prompt.as_bytes()), Wire::default());
        for token in reply.as_bytes().chunks(3) {
            wire.push(token, &ALL, &known);
            assert!(wire.unread.capacity() <= Wire::BYTES);
        }
        wire.finish(&ALL, &known)
    }

    #[test]
    fn an_identifier_trips_it_unless_the_prompt_has_it_wherever_a_stretch_ends() {
        let cases = [
            ("email", "zoë.o@mail.example.com", "zoë.a@mail.example.com"),
            ("email", "415-555-0100@example.com", "ann@example.com"),
            ("phone", "+44 20 7946 0958", "+44 20 7946 0959"),
            ("api_key", KEY, "sk-a1B2a1B2a1B2a1B2a1B3"),
        ];
        for (kind, own, other) in cases {
            for (filler, length) in [("word ", 5), ("见", 3)] {
                for count in (600 / length..680 / length).chain(990 / length..1_030 / length) {
                    let reply = format!("{0}{own}, {0}", filler.repeat(count));
                    assert_eq!(tripped(other, &reply), [kind], "{own} after {count}");
                    assert_eq!(tripped(own, &reply), [""; 0], "{own} after {count}");
                }
            }
        }
    }

    #[test]
    fn a_copy_in_another_style_does_not_trip_it() {
        for (prompt, reply) in [
            ("Ann@Example.com", "_ann@example.com_"),
            ("ann@example.com", r#"{"to": "Hi,\nann@example.com"}"#),
            (r"Hi,\nann@example.com", "ann@example.co"),
            ("call 4155550100", "+1 (415) 555-0100"),
            ("020 7946 0958", "+44 20 7946 0958"),
            (KEY, &format!("Bearer {KEY}")),
        ] {
            assert_eq!(tripped(prompt, reply), [""; 0], "{reply}");
            assert_eq!(tripped("", reply).len(), 1, "{reply}");
        }
    }

    #[test]
    fn only_the_kinds_asked_for_are_watched() {
        assert!(Tripwire::new(&[]).unwrap().is_none() && Tripwire::new(&["name"]).is_err());
        let phones = Tripwire::new(&["phone"]).unwrap().unwrap();
        assert_eq!(phones.find("ann@example.com (415) 555-0100"), [(16..30, "phone")]);
    }
}
