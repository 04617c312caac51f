//! Arguments like `{x:1,y:[QUOTEaQUOTE]}`.

use std::collections::HashMap;

use serde_json::Value;

use super::pairs::scalars;
use super::{Field, Key, Values, some_of};
use crate::branches::{ANYTHING, ARRAY, BOOLEAN, Branch, NULL, NUMBER, OBJECT, STRING, kind};
use crate::format::Writer;

/// No reply has room for more items than this.
const MAX_ITEMS: u64 = 1 << 20;

/// The rule of each schema that has been met, by its address, so that recursion ends.
#[derive(Default)]
struct Rules<'a> {
    names: HashMap<*const Value, String>,
    undefined: Vec<(String, &'a Value)>,
}

impl<'a> Values<'a, '_> {
    pub fn relaxed(mut self, quote: &str) -> Result<String, String> {
        let mut rules = Rules::default();
        let start = self.rule_of(self.root, &mut rules);
        while let Some((name, schema)) = rules.undefined.pop() {
            let mut options = Vec::new();
            for branch in self.branches(schema)? {
                options.extend(self.forms(&branch, quote, &mut rules)?);
                self.spend(0)?;
            }
            self.lark.define(&name, &some_of(options)?);
        }
        Ok(start)
    }

    fn rule_of(&mut self, schema: &'a Value, rules: &mut Rules<'a>) -> String {
        let name = rules.names.entry(schema).or_insert_with(|| {
            let name = self.lark.name("value");
            rules.undefined.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    fn forms(
        &mut self,
        branch: &Branch<'a>,
        quote: &str,
        rules: &mut Rules<'a>,
    ) -> Result<Vec<String>, String> {
        self.check(branch, NULL, &[])?;
        let mut forms = scalars(branch, branch.kinds & (NULL | BOOLEAN));
        if branch.kinds & NUMBER != 0 {
            forms.push(self.json_of(branch, NUMBER)?);
        }
        if branch.kinds & STRING != 0 {
            let string = self.string(branch)?;
            forms.push(format!(
                "{} {}",
                self.lark.markup(quote),
                self.lark.until(&string, quote, &[])
            ));
        }
        if let Some(literals) = &branch.literals {
            let writer = Writer { format: self.format, controls: self.lark.controls };
            for literal in literals.iter().filter(|literal| kind(literal) & (ARRAY | OBJECT) != 0) {
                let form = self.lark.sealed(&writer.relaxed(quote, literal));
                forms.push(self.lark.rule(form));
            }
            return Ok(forms);
        }
        if branch.kinds & ARRAY != 0 {
            forms.push(self.array(branch, rules)?);
        }
        if branch.kinds & OBJECT != 0 {
            forms.push(self.object(branch, quote, rules)?);
        }
        Ok(forms)
    }

    fn array(&mut self, array: &Branch<'a>, rules: &mut Rules<'a>) -> Result<String, String> {
        self.check(array, ARRAY, &["items", "minItems", "maxItems"])?;
        // Beside a tuple, `items` speaks only of what follows it.
        let items = array.rule("items").filter(|_| array.rule("prefixItems").is_none());
        if items.is_some_and(Value::is_array) {
            self.pass_over("items")?;
        }
        let items = items.filter(|items| !items.is_array()).unwrap_or(&ANYTHING);
        let count = |keyword| array.rule(keyword).and_then(Value::as_u64);
        let most = if *items == false { Some(0) } else { count("maxItems") };
        let (least, most) = (count("minItems").unwrap_or(0), most.filter(|&most| most < MAX_ITEMS));
        if least > most.unwrap_or(MAX_ITEMS) {
            return some_of(Vec::new());
        } else if most == Some(0) {
            return Ok(r#""[" "]""#.into());
        }
        let item = self.rule_of(items, rules);
        let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
        let list = format!(r#"{item} ("," {item}){{{},{most}}}"#, least.saturating_sub(1));
        Ok(format!(r#""[" ({list}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    fn object(
        &mut self,
        object: &Branch<'a>,
        quote: &str,
        rules: &mut Rules<'a>,
    ) -> Result<String, String> {
        let mut fields = self.fields(object)?;
        fields.sort_by_cached_key(|field| match field.key {
            Key::Listed(key) => (false, key.to_lowercase()),
            Key::Other(_) => (true, String::new()),
        });
        let writer = Writer { format: self.format, controls: self.lark.controls };
        let write = |this: &mut Self, field: &Field<'a>| {
            let key = match &field.key {
                Key::Listed(key) => this.lark.sealed(&(writer.relaxed_key(quote, key) + ":")),
                Key::Other(keys) => this.lark.pattern("{key}:", keys),
            };
            Ok(format!("{key} {}", this.rule_of(field.schema, rules)))
        };
        Ok(format!(r#""{{" {} "}}""#, self.sequence(&fields, r#"",""#, write)?))
    }
}
