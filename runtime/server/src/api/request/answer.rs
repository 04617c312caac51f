//! The form that an answer must take: `response_format`, and what vLLM and SGLang add to it.

use plimsoll_text::{Language, Shape, Source};
use serde_json::{Map, Value, json};

use super::{Fields, Model};
use crate::api::body::JsonBudget;
use crate::api::error::ApiError;
use crate::api::limits;

pub(in crate::api) struct Answer {
    /// The field that asked for it.
    pub param: &'static str,
    form: Form,
}

enum Form {
    Json(Value),
    Language(Language),
}

type Read = fn(&mut Fields, &str) -> Result<Option<Form>, ApiError>;

/// The fields of a request that can ask for a form, and those of its `structured_outputs`.
const FIELDS: [(&str, Read); 11] = [
    ("response_format", response_format),
    ("structured_outputs", structured_outputs),
    ("guided_json", schema),
    ("json_schema", schema),
    ("guided_regex", regex),
    ("regex", regex),
    ("guided_choice", choice),
    ("choice", choice),
    ("guided_grammar", grammar),
    ("grammar", grammar),
    ("ebnf", grammar),
];
const STRUCTURED: [(&str, Read); 5] = [
    ("json", schema),
    ("json_object", any_object),
    ("regex", regex),
    ("choice", choice),
    ("grammar", grammar),
];

impl Answer {
    /// The fields that [`Answer::read`] takes.
    pub fn fields() -> impl Iterator<Item = &'static str> {
        FIELDS.into_iter().map(|(name, _)| name)
    }

    /// `own` is what a field of the dialect's own has asked for already.
    pub fn read(fields: &mut Fields, own: Option<Answer>) -> Result<Option<Answer>, ApiError> {
        let answer = at_most_one(fields, &FIELDS, own)?;
        if let Some(Answer { param, form }) = &answer {
            let bytes = match form {
                Form::Json(schema) => schema.to_string().len(),
                Form::Language(language) => language.size(),
            };
            check_size(bytes, param)?;
        }
        Ok(answer)
    }

    /// From `{"type": "json_schema", "schema": …}` and the like, which is in the field `param`.
    pub fn of_format(format: Fields, param: &'static str) -> Result<Option<Answer>, ApiError> {
        Ok(self::format(format)?.map(|form| Answer { param, form }))
    }

    pub fn schema(&self) -> Option<&Value> {
        if let Form::Json(schema) = &self.form { Some(schema) } else { None }
    }
}

/// The grammar of a reply with this shape and, if there is one, this answer.
pub(super) fn source(
    shape: Shape,
    answer: Option<&Answer>,
    param: &str,
    model: &Model,
) -> Result<Source, ApiError> {
    let source = match answer.map(|answer| &answer.form) {
        Some(Form::Language(language)) => language.source(model.text, &shape),
        _ => model.text.source(&Shape { answer: answer.and_then(Answer::schema), ..shape }),
    };
    source.map_err(|error| ApiError::of_text(error, param))
}

/// Refuses schemas that together are too large to compile.
pub(super) fn check_size(bytes: usize, param: &str) -> Result<(), ApiError> {
    let limit = limits::SCHEMA_BYTES;
    let complaint = || format!("has {bytes} bytes of schema, over the limit of {limit}");
    if limit < bytes { Err(ApiError::invalid(param, complaint())) } else { Ok(()) }
}

fn at_most_one(
    fields: &mut Fields,
    known: &[(&'static str, Read)],
    mut found: Option<Answer>,
) -> Result<Option<Answer>, ApiError> {
    for &(param, read) in known {
        if let Some(form) = read(fields, param)?
            && let Some(other) = found.replace(Answer { param, form })
        {
            return Err(fields.invalid(param, format!("cannot be given with `{}`", other.param)));
        }
    }
    Ok(found)
}

fn response_format(fields: &mut Fields, name: &str) -> Result<Option<Form>, ApiError> {
    Ok(fields.object(name)?.map(format).transpose()?.flatten())
}

fn format(mut format: Fields) -> Result<Option<Form>, ApiError> {
    let schema = match format.require::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(json!({"type": "object"})),
        "json_schema" if format.has("schema") => {
            format.pass_over(&WRAPPER);
            Some(format.require::<Map<_, _>>("schema")?.into())
        }
        "json_schema" => Some(unwrapped(&mut format)?),
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    format.finish()?;
    Ok(schema.map(Form::Json))
}

/// What OpenAI puts beside a schema.
const WRAPPER: [&str; 3] = ["name", "description", "strict"];

/// A bare schema has one of these, and a wrapper whose `schema` is misspelt has none.
const KEYWORDS: [&str; 9] =
    ["type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"];

/// OpenAI's chat wraps a schema, and may leave it out. Workers AI gives the schema itself.
fn unwrapped(format: &mut Fields) -> Result<Value, ApiError> {
    let mut given: Map<_, _> = format.require("json_schema")?;
    match given.remove("schema") {
        Some(Value::Object(schema)) => Ok(schema.into()),
        None | Some(Value::Null) if given.keys().all(|key| WRAPPER.contains(&&**key)) => {
            Ok(json!({"type": "object"}))
        }
        None if given.get("name").is_some_and(Value::is_string)
            && !KEYWORDS.iter().any(|keyword| given.contains_key(*keyword)) =>
        {
            Err(format.invalid("json_schema", "has a `name` and other fields, but no `schema`"))
        }
        None => Ok(given.into()),
        _ => Err(format.invalid("json_schema.schema", "must be an object")),
    }
}

fn structured_outputs(fields: &mut Fields, name: &str) -> Result<Option<Form>, ApiError> {
    let Some(mut options) = fields.object(name)? else { return Ok(None) };
    let answer = at_most_one(&mut options, &STRUCTURED, None)?;
    options.finish()?;
    Ok(answer.map(|answer| answer.form))
}

/// An object, or the text of one.
fn schema(fields: &mut Fields, name: &str) -> Result<Option<Form>, ApiError> {
    let schema = match fields.take(name)? {
        None => return Ok(None),
        Some(Value::String(text)) if text.is_empty() => return Ok(None),
        Some(Value::String(text)) => {
            JsonBudget::new(0).parse(text.as_bytes()).map_err(|why| fields.invalid(name, why))?
        }
        Some(schema) => schema,
    };
    let wrong = || fields.invalid(name, "must be a JSON schema");
    if schema.is_object() { Ok(Some(Form::Json(schema))) } else { Err(wrong()) }
}

fn any_object(fields: &mut Fields, name: &str) -> Result<Option<Form>, ApiError> {
    Ok(fields.take(name)?.unwrap_or(false).then(|| Form::Json(json!({"type": "object"}))))
}

/// Clients that always fill in a field leave it empty to ask for nothing.
fn text(fields: &mut Fields, name: &str) -> Result<Option<String>, ApiError> {
    Ok(fields.take(name)?.filter(|text: &String| !text.is_empty()))
}

fn regex(fields: &mut Fields, name: &str) -> Result<Option<Form>, ApiError> {
    Ok(text(fields, name)?.map(Language::Regex).map(Form::Language))
}

fn grammar(fields: &mut Fields, name: &str) -> Result<Option<Form>, ApiError> {
    Ok(text(fields, name)?.map(Language::Grammar).map(Form::Language))
}

fn choice(fields: &mut Fields, name: &str) -> Result<Option<Form>, ApiError> {
    let choices = fields.take(name)?.filter(|choices: &Vec<String>| !choices.is_empty());
    Ok(choices.map(Language::Choice).map(Form::Language))
}
