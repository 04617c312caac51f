//! Writes rules in llguidance's dialect of Lark. A schema or a name enters as serialised JSON, so it
//! cannot add rules. A client's own Lark can, to its own reply's grammar.
//!
//! The lexer is greedy and never goes back, so the text between two control tokens is one terminal
//! wherever it can be, and free text is one terminal with the text that ends it.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::Source;
use crate::format::{Pattern, Piece};
use crate::seal::{self, Controls};

/// Enough to indent deep JSON, and too little for a model to get lost in.
const JSON_SPACE: &str = r"\x20|\n[\x20\t]{0,40}";

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// Each method adds the rules that it needs, and returns an expression.
pub(super) struct Lark<'a> {
    rules: Vec<String>,
    /// The name of each body that has a rule, so that none is written twice.
    named: HashMap<String, String>,
    names: usize,
    /// The bytes of all that it has been asked to write.
    pub work: usize,
    pub schemas: Vec<String>,
    pub controls: &'a Controls,
}

impl<'a> Lark<'a> {
    pub fn new(controls: &'a Controls) -> Lark<'a> {
        let (rules, named, schemas) = Default::default();
        Lark { rules, named, names: 0, work: 0, schemas, controls }
    }

    pub fn finish(mut self, start: &str) -> Source {
        self.define("start", start);
        Source { lark: self.rules.join("\n"), schemas: self.schemas }
    }

    /// The name for a rule that is defined later. A terminal's `stem` is in capitals.
    pub fn name(&mut self, stem: &str) -> String {
        self.names += 1;
        format!("{stem}_{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.work += body.len();
        self.rules.push(format!("{name}: {}", if body.trim().is_empty() { "\"\"" } else { body }));
    }

    pub fn rule(&mut self, body: String) -> String {
        self.once("rule", body)
    }

    fn terminal(&mut self, body: String) -> String {
        self.once("TEXT", body)
    }

    fn once(&mut self, stem: &str, body: String) -> String {
        let key = format!("{stem} {body}");
        if let Some(name) = self.named.get(&key) {
            self.work += body.len();
            return name.clone();
        }
        let name = self.name(stem);
        self.define(&name, &body);
        self.named.insert(key, name.clone());
        name
    }

    /// `lenient` passes over keywords that cannot be enforced, instead of refusing them.
    pub fn json(&mut self, schema: Value, lenient: bool) -> Result<String, String> {
        let Value::Object(mut schema) = schema else {
            return Err("a schema must be a JSON object".into());
        };
        let options = json!({"whitespace_pattern": JSON_SPACE, "lenient": lenient});
        schema.insert("x-guidance".into(), options);
        Ok(self.rule(format!("%json {}", Value::Object(schema))))
    }

    /// A pattern that has no name or key.
    pub fn markup(&mut self, notation: &str) -> String {
        self.pattern(notation, "")
    }

    /// Each marker is its token, or its text if the model has no such token. `word` is a terminal's
    /// expression for the name or the key.
    pub fn pattern(&mut self, notation: &str, word: &str) -> String {
        let (mut parts, mut run) = (Vec::new(), Vec::new());
        for piece in Pattern::new(notation).0 {
            match piece {
                Piece::Text(text) | Piece::Space(text) => {
                    let mut text = &*text;
                    while let Some((at, control)) = self.controls.find(text) {
                        run.extend((at > 0).then(|| literal(&text[..at])));
                        parts.extend(self.run(&mut run));
                        parts.push(format!("<[{}]>", control.id));
                        text = &text[at + control.marker.len()..];
                    }
                    run.extend((!text.is_empty()).then(|| literal(text)));
                }
                Piece::Name | Piece::Key => run.push(word.into()),
                Piece::Gap => run.push(r"/[ \n]?/".into()),
                Piece::Index => run.push("/[0-9]{1,4}/".into()),
                Piece::Id => run.push("/[0-9A-Za-z]{9}/".into()),
                Piece::Any => {}
            }
        }
        parts.extend(self.run(&mut run));
        parts.join(" ")
    }

    fn run(&mut self, run: &mut Vec<String>) -> Option<String> {
        (!run.is_empty()).then(|| self.terminal(std::mem::take(run).join(" ")))
    }

    /// Exactly this text, whose sealed markers are tokens.
    pub fn sealed(&self, text: &str) -> String {
        let part = |piece: seal::Piece| {
            let token = piece.control.map(|id| format!("<[{id}]>")).unwrap_or_default();
            format!("{} {token}", literal(&piece.text))
        };
        seal::pieces(text, self.controls).map(part).collect::<Vec<_>>().join(" ")
    }

    /// Text that fits the terminal's expression `body`, and spells none of the `markers`.
    pub fn without(&mut self, body: &str, markers: &[&str]) -> String {
        self.terminal(format!("({body}) & ~({ANY_TEXT} {} {ANY_TEXT})", one_of(markers)))
    }

    /// The same up to the pattern `end`, whose first marker it does not spell either.
    pub fn until(&mut self, body: &str, end: &str, markers: &[&str]) -> String {
        let pattern = Pattern::new(end);
        let first = pattern.anchor().unwrap_or(end);
        let markers = [&[first], markers].concat();
        let after_first = end.find(first).map_or(end.len(), |at| at + first.len());
        let (text, rest) = match self.controls.find(&end[..after_first]) {
            Some((at, _)) => {
                let body = format!("({body}) {}", literal(&end[..at]));
                (self.without(&body, &markers), &end[at..])
            }
            None => {
                let body = format!("({body}) {}", literal(&end[..after_first]));
                let early = format!("{ANY_TEXT} {} /(?s:.+)/", one_of(&markers));
                (self.terminal(format!("({body}) & ~({early})")), &end[after_first..])
            }
        };
        format!("{text} {}", self.markup(rest))
    }
}

/// Lark's strings are JSON's, except that they cannot hold a bare DEL.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(super) fn one_of(texts: &[&str]) -> String {
    either(texts.iter().map(|text| literal(text)).collect())
}

pub(super) fn either(options: Vec<String>) -> String {
    format!("({})", options.join(" | "))
}
