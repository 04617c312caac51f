//! Lines that parse as keys, and may be something else: a heading, a comment, a line cut short, or
//! columns in the wrong order.
//!
//! No rule can tell a short secret from the second word of a heading, so such lines stay in force,
//! with a warning. A name that may be a secret is replaced by a stand-in, since names are logged.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;

use super::Digest;
use super::line::{Line, is_name};

/// A shorter secret could be guessed, and a shorter name is not taken for a secret.
const SECRET_BYTES: usize = 16;
/// Random text has this many different characters, and a run of this many letters and digits.
const VARIETY: usize = 6;
const RUN: usize = 10;
/// The line numbers that one warning lists.
const LISTED: usize = 8;

/// One doubt, and the lines that raise it.
#[derive(Debug, PartialEq, Eq)]
pub struct Warning {
    lines: Vec<usize>,
    doubt: &'static str,
}

type Rule = (fn(&Line) -> bool, &'static str);

const RULES: [Rule; 6] = [
    (|line| line.is_open, "the file ends with no line break, so this line may be cut short"),
    (
        |line| line.secret.is_some_and(is_guessable),
        "the secret could be guessed; make one with `plimsoll keys new`, or, if this is a \
         heading or a comment, start it with `#`",
    ),
    (
        |line| line.secret.is_some_and(is_placeholder),
        "the secret looks like a variable or a placeholder, and is taken as it is written",
    ),
    (
        |line| line.secret.is_some_and(|secret| secret.trim_end_matches('=').contains('=')),
        "the secret looks like an option, and is taken as the secret",
    ),
    (
        |line| {
            !line.tenant.starts_with(char::is_alphanumeric)
                || line.tenant.eq_ignore_ascii_case("rem")
        },
        "this is a working key; to make it a comment, start it with `#`",
    ),
    (|line| line.expires.is_some_and(|at| at <= Timestamp::now()), "the key has expired"),
];

const EXPOSED: &str = "the tenant's name or `id=` may be a secret, so it is logged as `hidden:` \
                       and a digest; swap the columns, or, if the line is right and the name is \
                       no secret, write its secret as `sha256:`";

pub(super) fn warnings(lines: &[(usize, Line)], suspects: &Suspects) -> Vec<Warning> {
    let warning = |applies: &dyn Fn(&Line) -> bool, doubt| {
        let lines = lines.iter().filter(|(_, line)| applies(line)).map(|(number, _)| *number);
        Warning { lines: lines.collect(), doubt }
    };
    let exposed = warning(&|line| logged(line).any(|word| suspects.0.contains(word)), EXPOSED);
    let others = RULES.into_iter().map(|(applies, doubt)| warning(&applies, doubt));
    others.chain([exposed]).filter(|warning| !warning.lines.is_empty()).collect()
}

/// The names and ids that some line gives reason to take for a secret.
pub(super) struct Suspects<'a>(HashSet<&'a str>);

impl<'a> Suspects<'a> {
    pub fn among(lines: &[(usize, Line<'a>)], is_secret: impl Fn(&Digest) -> bool) -> Self {
        let mut suspects = HashSet::new();
        for (_, line) in lines {
            suspects.extend(logged(line).filter(|word| {
                let holds = |secret: &str| secret.len() >= SECRET_BYTES && word.contains(secret);
                let swapped = |secret: &str| {
                    let is_plainer = is_random(word) && !is_random(secret);
                    is_name(secret) && secret.len() < word.len() && is_plainer
                };
                word.len() >= SECRET_BYTES && is_secret(&Digest::of(word.as_bytes()))
                    || line.secret.is_some_and(|secret| holds(secret) || swapped(secret))
            }));
        }
        Suspects(suspects)
    }

    /// The word, or its stand-in. No name has a colon, so a stand-in is never another tenant's.
    pub fn fit_to_log(&self, word: &str) -> Arc<str> {
        if !self.0.contains(word) {
            return word.into();
        }
        // Not the word's own digest, part of which would then be in the keys file.
        let digest = Digest::of(format!("hidden:{word}").as_bytes());
        format!("hidden:{}", hex::encode(&digest.0[..8])).into()
    }
}

fn logged<'a>(line: &Line<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    [line.tenant].into_iter().chain(line.id)
}

fn has_digit(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_digit())
}

pub(super) fn is_guessable(secret: &str) -> bool {
    secret.len() < SECRET_BYTES
        || !has_digit(secret)
        || BTreeSet::from_iter(secret.bytes()).len() < VARIETY
}

fn is_placeholder(secret: &str) -> bool {
    secret.starts_with(['$', '%', '<', '{', '[', '('])
        || ["...", "***"].iter().any(|mask| secret.contains(mask))
}

fn is_random(word: &str) -> bool {
    let mut runs = word.split(|letter: char| !letter.is_ascii_alphanumeric());
    word.len() >= SECRET_BYTES && runs.any(|run| run.len() >= RUN && has_digit(run))
}

impl fmt::Display for Warning {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed: Vec<_> = self.lines.iter().take(LISTED).map(usize::to_string).collect();
        write!(out, "line{} {}", if listed.len() > 1 { "s" } else { "" }, listed.join(", "))?;
        if self.lines.len() > LISTED {
            write!(out, " and {} more", self.lines.len() - LISTED)?;
        }
        write!(out, ": {}", self.doubt)
    }
}
