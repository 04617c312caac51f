//! Arguments as a list of keys and values, where a string is bare and anything else is JSON.

use super::{Field, Key, Values, some_of};
use crate::branches::{
    ALL, ARRAY, BOOLEAN, Branch, INTEGER, Kinds, NULL, NUMBER, OBJECT, Reading, STRING, Walk, kind,
};
use crate::format::{Fit, Pairs, Pattern};
use crate::grammar::lark::{ANY_TEXT, either, literal, one_of};

/// The scalars of each kind that the schema says no more about.
const SCALARS: [(Kinds, &str); 4] = [
    (NULL, "/null/"),
    (BOOLEAN, "/true|false/"),
    (INTEGER, "/-?(0|[1-9][0-9]*)/"),
    (NUMBER & !INTEGER, r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"),
];

/// The texts that the parser does not take for a string, where that kind is allowed too.
const NO_STRINGS: [(Kinds, &str); 5] = [
    (NULL, r"/[ \t\r\n]*null[ \t\r\n]*/"),
    (BOOLEAN, r"/[ \t\r\n]*(true|false)[ \t\r\n]*/"),
    (NUMBER, r"/[ \t\r\n]*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?[ \t\r\n]*/"),
    (ARRAY, r"/\s*\[(?s:.*)/"),
    (OBJECT, r"/\s*\{(?s:.*)/"),
];

/// The lexer could not tell these strings from a number that has a rule of its own.
const LIKE_A_NUMBER: &str = r"/[ \t\r\n]*[-0-9](?s:.*)/";

impl<'a> Values<'a, '_> {
    pub fn pairs(mut self, pairs: &Pairs) -> Result<String, String> {
        let mut forms = Vec::new();
        for object in self.branches(self.root)? {
            if object.literals.is_some() {
                self.pass_over("enum")?;
            }
            let fields = self.fields(&object)?;
            forms.push(self.sequence(&fields, "", |this, field| this.pair(pairs, field))?);
        }
        Ok(format!("{} {}", some_of(forms)?, self.lark.markup(pairs.close)))
    }

    fn pair(&mut self, pairs: &Pairs, field: &Field<'a>) -> Result<String, String> {
        let mut walk = Walk::new(self.root);
        let (key, reading) = match &field.key {
            Key::Listed(key) => (key_in(pairs.head, key)?, walk.argument(Some(key))),
            Key::Other(keys) => (keys.clone(), walk.argument(None)),
        };
        self.spend(walk.steps)?;
        let branches = self.branches(field.schema)?;
        let (bare, json) = match pairs.text_head {
            Some(_) => self.apart(field, &branches)?,
            None => self.together(field, &branches, &reading)?,
        };
        let end = [pairs.pad, pairs.end].concat();
        let mut head = |head: &str| self.lark.pattern(&[head, pairs.pad].concat(), &key);
        let (text_head, head) = (head(pairs.text_head.unwrap_or(pairs.head)), head(pairs.head));
        let mut options = Vec::new();
        if !bare.is_empty() {
            options.push(format!("{text_head} {}", self.lark.until(&either(bare), &end, &[])));
        }
        if !json.is_empty() {
            options.push(format!("{head} {} {}", either(json), self.lark.markup(&end)));
        }
        Ok(format!("{} {}", some_of(options)?, self.lark.markup(pairs.after)))
    }

    /// A value's bare forms and its JSON forms, where the head tells which it is.
    fn apart(&mut self, field: &Field<'a>, branches: &[Branch<'a>]) -> Result<Forms, String> {
        let (mut bare, mut json) = Forms::default();
        if branches.iter().all(|branch| branch.kinds & STRING == 0) {
            return Ok((bare, vec![self.json(field.schema)?]));
        }
        for branch in branches {
            if branch.kinds & STRING != 0 {
                bare.push(self.string(branch)?);
            }
            if branch.kinds != STRING {
                json.push(self.json_of(branch, ALL & !STRING)?);
            }
        }
        Ok((bare, json))
    }

    /// The same where only the text tells, so that no string may look like another kind of value.
    fn together(
        &mut self,
        field: &Field<'a>,
        branches: &[Branch<'a>],
        reading: &Reading,
    ) -> Result<Forms, String> {
        let (mut bare, mut json) = Forms::default();
        if branches.iter().any(Branch::is_anything) && reading.kinds == ALL {
            return Ok((vec![ANY_TEXT.into()], json));
        }
        if branches.iter().all(|branch| branch.kinds & STRING == 0) {
            return self.apart(field, branches);
        }
        let others = NO_STRINGS.iter().filter(|(kinds, _)| reading.kinds & kinds != 0);
        let mut no_strings: Vec<String> = others.map(|(_, texts)| (*texts).into()).collect();
        let mut has_number_rule = false;
        for branch in branches {
            let is_bounded = branch.keywords(NUMBER).next().is_some();
            let of_json = branch.kinds & (ARRAY | OBJECT | if is_bounded { NUMBER } else { 0 });
            if of_json != 0 {
                json.push(self.json_of(branch, of_json)?);
            }
            has_number_rule |= of_json & NUMBER != 0;
            let scalars = branch.kinds & !STRING & !of_json;
            if scalars != 0 {
                self.check(branch, scalars, &[])?;
                bare.extend(self::scalars(branch, scalars));
            }
        }
        no_strings.extend(has_number_rule.then(|| LIKE_A_NUMBER.into()));
        for branch in branches.iter().filter(|branch| branch.kinds & STRING != 0) {
            let string = self.string(branch)?;
            bare.push(match no_strings.is_empty() || branch.literals.is_some() {
                true => string,
                false => format!("({string} & ~{})", either(no_strings.clone())),
            });
        }
        Ok((bare, json))
    }

    pub(super) fn json_of(&mut self, branch: &Branch, kinds: Kinds) -> Result<String, String> {
        self.check(branch, 0, &[])?;
        self.json(&branch.schema(kinds))
    }
}

/// Expressions for a terminal, and rules.
type Forms = (Vec<String>, Vec<String>);

/// Terminals' expressions for a branch's values of these kinds.
pub(super) fn scalars(branch: &Branch, kinds: Kinds) -> Vec<String> {
    let Some(literals) = &branch.literals else {
        let own = SCALARS.iter().filter(|(own, _)| own & kinds != 0);
        return own.map(|(_, texts)| (*texts).into()).collect();
    };
    let own = literals.iter().filter(|literal| kind(literal) & kinds != 0);
    own.map(|literal| one_of(&[&literal.to_string()])).collect()
}

/// A key's expression, if the parser would read it back.
fn key_in(head: &str, key: &str) -> Result<String, String> {
    let head = Pattern::new(head);
    let written = head.filled(key, 0);
    let fits = 2 * written.len() < Pattern::LONGEST
        && head.fit(&written) == Fit::Whole { word: key, rest: "" };
    let refusal = || format!("this model's calls cannot have an argument named {key:.99?}");
    if fits { Ok(literal(key)) } else { Err(refusal()) }
}
