//! Answers that follow something other than a JSON schema.

use llguidance::regex_to_lark;
use regex_syntax::ast::parse::Parser;
use serde_json::json;

use super::lark::{Lark, literal};
use super::{Shape, Source, gbnf, reply};
use crate::{Text, TextError};

/// The texts that an answer may be. It has no `Debug`, so that it cannot reach a log.
#[non_exhaustive]
pub enum Language {
    /// It must match whole. `\d` and `\w` are ASCII, as in a schema's patterns.
    Regex(String),
    Choice(Vec<String>),
    /// In GBNF, from `root`, or in llguidance's Lark, from `start`.
    Grammar(String),
}

impl Language {
    /// [`Text::source`], with this in place of the shape's `answer`.
    pub fn source(&self, text: &Text, shape: &Shape) -> Result<Source, TextError> {
        reply::source(text, shape, Some(self)).map_err(TextError::Grammar)
    }

    /// The bytes of it that came from the request.
    pub fn size(&self) -> usize {
        match self {
            Language::Regex(text) | Language::Grammar(text) => text.len(),
            Language::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        }
    }

    pub(super) fn rule(&self, lark: &mut Lark) -> Result<String, String> {
        lark.schemas.push(self.as_schema());
        Ok(lark.rule(format!("%lark {{ {}\n}}", self.lark()?)))
    }

    /// A Lark grammar of its own.
    fn lark(&self) -> Result<String, String> {
        Ok(match self {
            Language::Regex(regex) => {
                let wrong =
                    |error: regex_syntax::ast::Error| format!("in the regex, {}", error.kind());
                Parser::new().parse(regex).map_err(wrong)?;
                format!("start: /(?:{})/", regex_to_lark(regex, "dw"))
            }
            Language::Choice(choices) if choices.is_empty() => {
                return Err("it has no choice".into());
            }
            Language::Choice(choices) => {
                let choices: Vec<String> = choices.iter().map(|choice| literal(choice)).collect();
                format!("start: CHOICE\nCHOICE: {}", choices.join(" | "))
            }
            Language::Grammar(text) => match text.trim_start_matches('\u{feff}') {
                text if gbnf::is_gbnf(text) => gbnf::to_lark(text)?,
                text => text.replace("\r\n", "\n"),
            },
        })
    }

    /// A schema that gets it the checks that any client's pattern gets.
    fn as_schema(&self) -> String {
        let pattern = if let Language::Regex(regex) = self { regex } else { "" };
        json!({"pattern": pattern}).to_string()
    }
}
