//! Writes a reply's shape in llguidance's dialect of Lark. A schema or a name enters as
//! serialised JSON, so it cannot add rules. A client's own Lark can, to its own reply's grammar.

use serde_json::{Value, json};

use super::{Calls, Language, Shape, Source, arguments};
use crate::reply::{CALL, END_CALL, END_THINK, THINK};
use crate::{Thinking, Tokenizer, ToolFormat};

/// Enough to indent deep JSON, and too little for a model to get lost in.
const JSON_SPACE: &str = r"\x20|\n[\x20\t]{0,40}";

pub(super) fn source(
    shape: &Shape,
    language: Option<&Language>,
    format: ToolFormat,
    tokenizer: &Tokenizer,
) -> Result<Source, String> {
    let mut lark = Lark { rules: Vec::new(), schemas: Vec::new(), tokenizer };
    // First, so that errors in it have the client's own line numbers.
    let own = language.map(|language| lark.language(language)).transpose()?;
    let mut replies = Vec::new();
    if let Some(calls) = &shape.calls {
        let prose_first = !calls.required && shape.answer.is_none() && own.is_none();
        replies.push(lark.calls(calls, format, prose_first, shape.answer.is_some())?);
    }
    if !shape.calls.is_some_and(|calls| calls.required) {
        replies.push(match (own, shape.answer) {
            (Some(rule), _) => rule,
            (None, Some(answer)) => {
                lark.schemas.push(answer.to_string());
                lark.json("answer", answer.clone(), false)?
            }
            _ if format == ToolFormat::Llama => r"/\s*([^{\s](?s:.*))?/".into(),
            _ => lark.without("PROSE", CALL),
        });
    }
    let reasoning = match shape.thinking {
        Thinking::No => String::new(),
        Thinking::Yes => format!(r"{} /\n{{1,2}}/?", lark.through("thought", END_THINK)),
        Thinking::Maybe => {
            let (open, rest) = (lark.marker(THINK), lark.through("thought", END_THINK));
            format!(r#"("\n"? {open} {rest} /\n{{1,2}}/?)?"#)
        }
    };
    lark.rule("start", format!("{reasoning} ({})", replies.join(" | ")));
    Ok(Source { lark: lark.rules.join("\n"), schemas: lark.schemas })
}

/// Each method adds the rules that it needs, and returns an expression.
struct Lark<'a> {
    rules: Vec<String>,
    schemas: Vec<String>,
    tokenizer: &'a Tokenizer,
}

impl Lark<'_> {
    fn rule(&mut self, name: &str, body: String) -> String {
        self.rules.push(format!("{name}: {body}"));
        name.into()
    }

    fn language(&mut self, language: &Language) -> Result<String, String> {
        self.schemas.push(language.as_schema());
        Ok(self.rule("answer", format!("%lark {{ {}\n}}", language.lark()?)))
    }

    /// GLM's own argument format cannot carry a schema, so it is given Qwen's, which its parser
    /// reads too.
    fn calls(
        &mut self,
        calls: &Calls,
        format: ToolFormat,
        prose_first: bool,
        beside_json: bool,
    ) -> Result<String, String> {
        let key = if format == ToolFormat::Llama { "parameters" } else { "arguments" };
        let mut functions = Vec::new();
        for (index, tool) in calls.tools.iter().enumerate() {
            let enforced = calls.required || tool.is_strict();
            let schema = if enforced { arguments::schema(tool) } else { json!({"type": "object"}) };
            self.schemas.extend(enforced.then(|| schema.to_string()));
            let name = format!("arguments_{index}");
            functions.push(if format == ToolFormat::Llama && beside_json {
                // Both start with `{`, and one lexer must read them alike.
                let properties = json!({"name": {"const": tool.name}, key: {"type": "object"}});
                self.json(&name, whole_call(properties, key, schema), !tool.is_strict())?
            } else {
                let head = literal(&format!(r#"{{"name": {}, "{key}": "#, literal(&tool.name)));
                format!(r#"{head} {} "}}""#, self.json(&name, schema, !tool.is_strict())?)
            });
        }
        let function = self.rule("function", functions.join(" | "));

        let (first, further) = if format == ToolFormat::Llama {
            (function.clone(), format!(r#""; " {function}"#))
        } else {
            let open = self.marker(CALL);
            let lead = if prose_first { self.through("lead", CALL) } else { open.clone() };
            let rest = format!(r#""\n" {function} "\n" {}"#, self.marker(END_CALL));
            (format!("{lead} {rest}"), format!(r#""\n" {open} {rest}"#))
        };
        Ok(if calls.parallel { format!("{first} ({further})*") } else { first })
    }

    /// `lenient` passes over keywords that cannot be enforced, instead of refusing them.
    fn json(&mut self, name: &str, schema: Value, lenient: bool) -> Result<String, String> {
        let Value::Object(mut schema) = schema else {
            return Err("a schema must be a JSON object".into());
        };
        let options = json!({"whitespace_pattern": JSON_SPACE, "lenient": lenient});
        schema.insert("x-guidance".into(), options);
        Ok(self.rule(name, format!("%json {}", Value::Object(schema))))
    }

    fn token(&self, marker: &str) -> Option<u32> {
        let control = self.tokenizer.controls().starting(marker)?;
        (control.marker == marker).then_some(control.id)
    }

    /// The marker's token, or its text if the model has no such token.
    fn marker(&self, marker: &str) -> String {
        self.token(marker).map_or_else(|| literal(marker), |id| format!("<[{id}]>"))
    }

    /// Any text in which the marker is not spelt out.
    fn without(&mut self, name: &str, marker: &str) -> String {
        self.rule(name, format!("/(?s:.*)/ & ~/(?s:.*){}(?s:.*)/", marker.replace('/', r"\/")))
    }

    /// Any text up to and including the marker.
    fn through(&mut self, name: &str, marker: &str) -> String {
        if self.token(marker).is_some() {
            return format!(
                "{} {}",
                self.without(&name.to_uppercase(), marker),
                self.marker(marker)
            );
        }
        self.rule(&format!("{name}[lazy]"), format!("/(?s:.*){}/", marker.replace('/', r"\/")));
        name.into()
    }
}

/// Lark's strings are JSON's, except that they cannot hold a bare DEL.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// The schema of a call. The arguments get an `$id`, so that their references still start from them.
fn whole_call(mut properties: Value, key: &str, mut arguments: Value) -> Value {
    arguments["$id"] = "urn:arguments".into();
    properties[key] = arguments;
    json!({
        "type": "object",
        "properties": properties,
        "required": ["name", key],
        "additionalProperties": false,
    })
}
