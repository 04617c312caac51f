//! A JSON schema as a flat list of alternatives, for formats that do not write their values as JSON.
//!
//! The parser and the grammars both ask here what an argument may be, so they cannot disagree.

use serde_json::{Map, Value};

/// A set of JSON's types.
pub(crate) type Kinds = u8;
pub(crate) const STRING: Kinds = 1;
pub(crate) const INTEGER: Kinds = 2;
pub(crate) const NUMBER: Kinds = INTEGER | 4;
pub(crate) const BOOLEAN: Kinds = 8;
pub(crate) const NULL: Kinds = 16;
pub(crate) const ARRAY: Kinds = 32;
pub(crate) const OBJECT: Kinds = 64;
pub(crate) const ALL: Kinds = 127;

const NAMES: [(&str, Kinds); 7] = [
    ("string", STRING),
    ("number", NUMBER),
    ("integer", INTEGER),
    ("boolean", BOOLEAN),
    ("null", NULL),
    ("array", ARRAY),
    ("object", OBJECT),
];

/// The keywords that narrow a value of some kinds.
const RULES: [(Kinds, &[&str]); 7] = [
    (STRING, &["minLength", "maxLength", "pattern", "format"]),
    (NUMBER, &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
    (ARRAY, &["items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"]),
    (OBJECT, &["properties", "required", "additionalProperties", "patternProperties"]),
    (OBJECT, &["minProperties", "maxProperties", "propertyNames", "dependencies"]),
    (OBJECT, &["dependentRequired", "dependentSchemas"]),
    (ALL, &["not", "if", "unevaluatedItems", "unevaluatedProperties"]),
];

/// The work and the depth that one value's references and alternatives may take.
const MAX_STEPS: usize = 20_000;
const MAX_DEPTH: usize = 32;

/// A step is one listed value, or so many bytes of text. Reading a subschema takes several.
const STEP_BYTES: usize = 64;
const SCHEMA_STEPS: usize = 16;

/// The schema that allows everything.
pub(crate) static ANYTHING: Value = Value::Bool(true);

#[derive(Clone)]
pub(crate) struct Branch<'a> {
    pub kinds: Kinds,
    /// From `const` and `enum`.
    pub literals: Option<Vec<&'a Value>>,
    rules: Vec<(Kinds, &'static str, &'a Value)>,
    /// A keyword that could not be flattened, so that the branch allows too much.
    pub loose: Option<&'static str>,
}

impl<'a> Branch<'a> {
    pub fn rule(&self, keyword: &str) -> Option<&'a Value> {
        self.rules.iter().find(|rule| rule.1 == keyword).map(|rule| rule.2)
    }

    /// The keywords that bear on these kinds.
    pub fn keywords(&self, kinds: Kinds) -> impl Iterator<Item = &'static str> {
        self.rules.iter().filter(move |rule| rule.0 & kinds != 0).map(|rule| rule.1)
    }

    pub fn is_anything(&self) -> bool {
        self.kinds == ALL && self.literals.is_none() && self.rules.is_empty()
    }

    /// The schema of an object's field.
    pub fn field(&self, key: &str) -> &'a Value {
        let listed = self.rule("properties").and_then(|properties| properties.get(key));
        listed.unwrap_or_else(|| self.others())
    }

    /// The schema of the fields that it does not list.
    pub fn others(&self) -> &'a Value {
        let others = self.rule("additionalProperties");
        others.filter(|_| self.rule("patternProperties").is_none()).unwrap_or(&ANYTHING)
    }

    /// A schema again, of only these kinds.
    pub fn schema(&self, kinds: Kinds) -> Value {
        let kinds = kinds & self.kinds;
        let rules = self.rules.iter().filter(|rule| rule.0 & kinds != 0);
        let mut schema: Map<_, _> = rules.map(|rule| (rule.1.into(), rule.2.clone())).collect();
        let names = NAMES.iter().filter(|(_, own)| kinds & own == *own);
        schema.insert("type".into(), names.map(|(name, _)| *name).collect());
        if let Some(literals) = &self.literals {
            let own = literals.iter().filter(|literal| kind(literal) & kinds != 0);
            schema.insert("enum".into(), own.copied().cloned().collect());
        }
        schema.into()
    }

    fn of(schema: &'a Value) -> Branch<'a> {
        let rules = RULES.iter().flat_map(|(kinds, keywords)| {
            keywords.iter().filter_map(|&keyword| Some((*kinds, keyword, schema.get(keyword)?)))
        });
        let named = |name: &Value| NAMES.iter().find(|(own, _)| name == own).map(|it| it.1);
        let kinds = match &schema["type"] {
            Value::Null => Some(if *schema == false { 0 } else { ALL }),
            Value::Array(all) if all.len() <= NAMES.len() => {
                all.iter().try_fold(0, |sum, name| Some(sum | named(name)?))
            }
            name => named(name),
        };
        let listed = || schema["enum"].as_array().map(|all| all.iter().collect());
        Branch {
            kinds: kinds.unwrap_or(ALL),
            literals: schema.get("const").map(|only| vec![only]).or_else(listed),
            rules: rules.collect(),
            loose: kinds.is_none().then_some("type"),
        }
    }

    /// What fits both.
    fn and(mut self, other: &Branch<'a>) -> Branch<'a> {
        self.kinds &= other.kinds;
        self.loose = self.loose.or(other.loose);
        match (&mut self.literals, &other.literals) {
            (Some(own), Some(theirs)) => own.retain(|literal| theirs.contains(literal)),
            (own @ None, theirs) => own.clone_from(theirs),
            (Some(_), None) => {}
        }
        // `additionalProperties` speaks only of the `properties` beside it.
        let spoils = |a: &Branch, b: &Branch| {
            a.rule("additionalProperties").is_some() && b.rule("properties").is_some()
        };
        if spoils(&self, other) || spoils(other, &self) {
            self.loose = Some("additionalProperties");
        }
        for rule in &other.rules {
            match self.rule(rule.1) {
                None => self.rules.push(*rule),
                Some(own) if is_same(own, rule.2) => {}
                Some(_) => self.loose = Some(rule.1),
            }
        }
        self.narrowed()
    }

    fn narrowed(mut self) -> Branch<'a> {
        if let Some(literals) = &mut self.literals {
            literals.retain(|literal| kind(literal) & self.kinds != 0);
            self.kinds = literals.iter().fold(0, |sum, literal| sum | kind(literal));
        }
        self
    }

    /// Whether no value fits both, as far as their kinds, their literals or a tag can show.
    fn excludes(&self, other: &Branch<'a>) -> bool {
        let requires = |it: &Branch, key: &Value| {
            it.rule("required").and_then(Value::as_array).is_some_and(|all| all.contains(key))
        };
        let is_tag = |key: &Value| {
            let [a, b] = [self, other].map(|it| tag(it.field(key.as_str().unwrap_or(""))));
            a.is_some() && b.is_some() && a != b && requires(other, key)
        };
        let mut keys = self.rule("required").and_then(Value::as_array).into_iter().flatten();
        let shared = self.clone().and(other).kinds;
        shared == 0 || (shared == OBJECT && keys.any(is_tag))
    }

    /// A measure of the work of copying or comparing it.
    fn size(&self) -> usize {
        let read = self.rules.iter().filter(|rule| rule.1 == "required" || rule.2.is_string());
        let values = self.literals.iter().flatten().copied().chain(read.map(|rule| rule.2));
        1 + values.map(steps).sum::<usize>()
    }
}

fn steps(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len() / STEP_BYTES,
        Value::Array(items) => items.iter().map(steps).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(key, it)| key.len() / STEP_BYTES + steps(it)).sum()
        }
        _ => 0,
    }
}

/// The one short string that a schema allows, if it is such.
fn tag(schema: &Value) -> Option<&str> {
    let listed = || schema["enum"].as_array().filter(|all| all.len() == 1)?.first();
    schema.get("const").or_else(listed)?.as_str().filter(|text| text.len() < STEP_BYTES)
}

/// Lists and objects count as different unless they are the very same, which takes no time.
fn is_same(a: &Value, b: &Value) -> bool {
    std::ptr::eq(a, b) || (!a.is_array() && !a.is_object() && a == b)
}

pub(crate) fn kind(value: &Value) -> Kinds {
    match value {
        Value::String(_) => STRING,
        Value::Number(number) if number.as_f64().is_some_and(|it| it.fract() == 0.0) => INTEGER,
        Value::Number(_) => NUMBER & !INTEGER,
        Value::Bool(_) => BOOLEAN,
        Value::Null => NULL,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

/// What an argument may be, in any of the forms that its tool's schema allows.
#[derive(Clone)]
pub(crate) struct Reading {
    pub kinds: Kinds,
    /// The strings that are listed by name, where a value need not be a string.
    pub texts: Vec<String>,
}

/// A bounded walk through the schemas under `root`.
pub(crate) struct Walk<'a> {
    root: &'a Value,
    pub steps: usize,
}

impl<'a> Walk<'a> {
    pub fn new(root: &'a Value) -> Walk<'a> {
        Walk { root, steps: 0 }
    }

    pub fn branches(&mut self, schema: &'a Value) -> Result<Vec<Branch<'a>>, String> {
        self.flatten(schema, 0)
    }

    /// For a field of the root, or for any that it does not list. One that the schema forbids, or is
    /// unclear about, may be anything.
    pub fn argument(&mut self, key: Option<&str>) -> Reading {
        let mut read = || {
            let mut all = Vec::new();
            for object in self.branches(self.root)? {
                all.extend(self.branches(key.map_or(object.others(), |key| object.field(key)))?);
            }
            Ok::<_, String>(all)
        };
        let all = read().unwrap_or_default();
        let kinds = all.iter().fold(0, |sum, branch| sum | branch.kinds);
        let literals = all.iter().flat_map(|branch| branch.literals.iter().flatten());
        let texts = literals.filter(|_| kinds != STRING).filter_map(|literal| literal.as_str());
        Reading {
            kinds: if kinds == 0 { ALL } else { kinds },
            texts: texts.map(From::from).collect(),
        }
    }

    fn flatten(&mut self, schema: &'a Value, depth: usize) -> Result<Vec<Branch<'a>>, String> {
        if depth > MAX_DEPTH {
            return Err(format!(
                "its references and alternatives nest more than {MAX_DEPTH} levels"
            ));
        }
        let own = Branch::of(schema);
        self.spend(SCHEMA_STEPS + own.size() + steps(&schema["$ref"]))?;
        let own = own.narrowed();
        let members = |keyword| schema[keyword].as_array();
        let target = schema["$ref"].as_str().map(|uri| resolve(self.root, uri)).transpose()?;
        let mut factors = Vec::new();
        for member in target.into_iter().chain(members("allOf").into_iter().flatten()) {
            factors.push(self.flatten(member, depth + 1)?);
        }
        for keyword in ["anyOf", "oneOf"] {
            let Some(members) = members(keyword) else { continue };
            let mut options: Vec<Branch> = Vec::new();
            for member in members {
                let mut more = self.flatten(member, depth + 1)?;
                for option in more.iter_mut().filter(|_| keyword == "oneOf") {
                    self.spend(option.size() * own.size())?;
                    let narrow = option.clone().and(&own);
                    for earlier in &options {
                        self.spend(narrow.size() * earlier.size())?;
                        if !narrow.excludes(earlier) {
                            option.loose = Some(keyword);
                        }
                    }
                }
                options.append(&mut more);
            }
            factors.push(options);
        }
        let mut all = vec![own];
        for factor in factors {
            let mut product = Vec::new();
            for (a, b) in all.iter().flat_map(|a| factor.iter().map(move |b| (a, b))) {
                self.spend(a.size() * b.size())?;
                product.push(a.clone().and(b));
            }
            all = product;
        }
        all.retain(|branch| branch.kinds != 0);
        Ok(all)
    }

    fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps += steps;
        let over = || format!("one value's alternatives take more than {MAX_STEPS} steps to list");
        if self.steps > MAX_STEPS { Err(over()) } else { Ok(()) }
    }
}

/// What a `$ref` points to.
pub(crate) fn resolve<'a>(root: &'a Value, uri: &str) -> Result<&'a Value, String> {
    let pointer = uri.strip_prefix('#').and_then(percent_decoded);
    let target = pointer.and_then(|pointer| root.pointer(&pointer));
    target.ok_or_else(|| format!("`$ref` {uri:.99} points to nothing in it"))
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next()?);
    for part in parts {
        let (hex, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(hex, 16).ok()?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}
