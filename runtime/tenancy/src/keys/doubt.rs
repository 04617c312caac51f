//! Lines that parse as keys, and may be something else: a heading, a comment, a line cut short, or
//! columns in the wrong order.
//!
//! No rule can tell a short secret from the second word of a heading, so such lines stay in force,
//! with a warning. Only a line that would put a secret in the logs is refused.

use std::collections::BTreeSet;
use std::fmt;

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

const RULES: [Rule; 5] = [
    (|line| line.is_open, "the file ends with no line break, so this line may be cut short"),
    (
        |line| line.secret.is_some_and(is_guessable),
        "the secret could be guessed; make one with `openssl rand -hex 32`, or, if this is a \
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
];

pub(super) fn warnings(lines: &[(usize, Line)]) -> Vec<Warning> {
    let warning = |(applies, doubt): Rule| {
        let lines = lines.iter().filter(|(_, line)| applies(line)).map(|(number, _)| *number);
        Warning { lines: lines.collect(), doubt }
    };
    RULES.into_iter().map(warning).filter(|warning| !warning.lines.is_empty()).collect()
}

/// Why the line's tenant or id, both of which are logged, may be a secret.
pub(super) fn exposure(line: &Line, is_secret: impl Fn(&Digest) -> bool) -> Option<String> {
    let logged = [("the tenant's name", line.tenant), ("`id=`", line.id.unwrap_or_default())];
    logged.into_iter().filter(|(_, word)| word.len() >= SECRET_BYTES).find_map(|(what, word)| {
        let holds = |secret: &str| secret.len() >= SECRET_BYTES && word.contains(secret);
        let swapped = |secret: &str| {
            is_name(secret) && secret.len() < word.len() && is_random(word) && !is_random(secret)
        };
        if is_secret(&Digest::of(word.as_bytes())) || line.secret.is_some_and(holds) {
            Some(format!("{what} holds a secret, and would be logged"))
        } else {
            line.secret.is_some_and(swapped).then(|| {
                format!(
                    "{what} looks like the secret, and would be logged; swap the two, or, if the \
                     line is right, write its secret as `sha256:`"
                )
            })
        }
    })
}

fn has_digit(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_digit())
}

fn is_guessable(secret: &str) -> bool {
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
