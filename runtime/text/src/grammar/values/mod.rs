//! Holds arguments to their schema in the formats that do not write them as JSON.
//!
//! Whatever is JSON in those is still llguidance's to enforce. The rest is written out here.

mod pairs;
mod relaxed;
mod standalone;
mod strings;

use std::collections::HashSet;

use serde_json::Value;

use super::lark::{Lark, either, one_of};
use crate::branches::{Branch, Kinds, OBJECT, Walk};
use crate::format::CallFormat;

/// References let a small schema stand for a large grammar, and this runs in the server itself.
const MAX_WORK: usize = 4 << 20;

/// The key of a field that the schema does not list.
const OTHER_KEY: &str = r#"/[^\x00-\x20<>"{}\[\]:,]{1,100}/"#;

/// The writer of one tool's arguments.
pub(super) struct Values<'a, 'b> {
    lark: &'a mut Lark<'b>,
    format: &'a CallFormat,
    root: &'a Value,
    /// Keywords that cannot be enforced are passed over, instead of refused.
    lenient: bool,
}

/// An object's field.
struct Field<'a> {
    key: Key<'a>,
    schema: &'a Value,
    is_required: bool,
}

enum Key<'a> {
    Listed(&'a str),
    /// Any number of others, with this expression for their keys.
    Other(String),
}

impl<'a, 'b> Values<'a, 'b> {
    pub fn new(
        lark: &'a mut Lark<'b>,
        format: &'a CallFormat,
        root: &'a Value,
        lenient: bool,
    ) -> Self {
        Values { lark, format, root, lenient }
    }

    fn branches(&mut self, schema: &'a Value) -> Result<Vec<Branch<'a>>, String> {
        let mut walk = Walk::new(self.root);
        let branches = walk.branches(schema)?;
        self.spend(walk.steps)?;
        Ok(branches)
    }

    fn spend(&mut self, work: usize) -> Result<(), String> {
        self.lark.work += work;
        let over = || format!("it is over the limit of {} MiB for its grammar", MAX_WORK >> 20);
        if self.lark.work > MAX_WORK { Err(over()) } else { Ok(()) }
    }

    /// Refuses a branch that says more of these kinds than the `enforced` keywords do.
    fn check(&self, branch: &Branch, kinds: Kinds, enforced: &[&str]) -> Result<(), String> {
        let other = || branch.keywords(kinds).find(|keyword| !enforced.contains(keyword));
        branch.loose.or_else(other).map_or(Ok(()), |keyword| self.pass_over(keyword))
    }

    fn pass_over(&self, keyword: &str) -> Result<(), String> {
        let name = self.format.name;
        let refusal = || format!("this use of `{keyword}` is not supported in the `{name}` format");
        if self.lenient { Ok(()) } else { Err(refusal()) }
    }

    /// A part of the schema, as JSON.
    fn json(&mut self, schema: &Value) -> Result<String, String> {
        let rule = self.lark.json(standalone::schema(schema, self.root)?, self.lenient)?;
        self.spend(0).map(|()| rule)
    }

    /// In the schema's order, and then those that it does not list.
    fn fields(&mut self, object: &Branch<'a>) -> Result<Vec<Field<'a>>, String> {
        self.check(object, OBJECT, &["properties", "required", "additionalProperties"])?;
        let required = object.rule("required").and_then(Value::as_array).into_iter().flatten();
        let required: Vec<&str> = required.filter_map(Value::as_str).collect();
        let listed = object.rule("properties").and_then(Value::as_object).into_iter().flatten();
        let mut keys: Vec<&str> = listed.map(|(key, _)| key.as_str()).collect();
        let mut seen: HashSet<&str> = keys.iter().copied().collect();
        keys.extend(required.iter().filter(|key| seen.insert(key)));
        self.spend(keys.iter().map(|key| key.len() + 1).sum())?;

        let required: HashSet<&str> = required.into_iter().collect();
        let field = |&key: &&'a str| Field {
            key: Key::Listed(key),
            schema: object.field(key),
            is_required: required.contains(key),
        };
        let mut fields: Vec<_> = keys.iter().map(field).collect();
        let others = match keys.is_empty() {
            true => OTHER_KEY.into(),
            false => format!("({OTHER_KEY} & ~{})", one_of(&keys)),
        };
        fields.push(Field { key: Key::Other(others), schema: object.others(), is_required: false });
        fields.retain(|field| field.is_required || *field.schema != false);
        Ok(fields)
    }

    /// The fields in order, with `comma` between any two. `write` gives one field's expression.
    fn sequence(
        &mut self,
        fields: &[Field<'a>],
        comma: &str,
        mut write: impl FnMut(&mut Self, &Field<'a>) -> Result<String, String>,
    ) -> Result<String, String> {
        // What is left from some field on: when none has been written yet, and when one has.
        let (mut opening, mut following) = ("\"\"".to_owned(), String::new());
        for field in fields.iter().rev() {
            let own = write(self, field)?;
            let own = self.lark.rule(own);
            following = match field.key {
                Key::Other(_) => {
                    let rest = self.lark.rule(format!("({comma} {own})* {following}"));
                    opening = self.lark.rule(format!("{own} {rest} | {opening}"));
                    rest
                }
                Key::Listed(_) if field.is_required => {
                    opening = self.lark.rule(format!("{own} {following}"));
                    self.lark.rule(format!("{comma} {opening}"))
                }
                Key::Listed(_) => {
                    opening = self.lark.rule(format!("{own} {following} | {opening}"));
                    self.lark.rule(format!("({comma} {own})? {following}"))
                }
            };
        }
        Ok(opening)
    }
}

fn some_of(options: Vec<String>) -> Result<String, String> {
    if options.is_empty() { Err("no text can satisfy it".into()) } else { Ok(either(options)) }
}
