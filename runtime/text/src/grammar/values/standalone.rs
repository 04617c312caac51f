//! A part of a schema as a schema of its own.

use serde_json::{Map, Value, json};

use crate::branches::resolve;

/// The keywords whose keys are names, and not keywords.
const OF_NAMES: [&str; 2] = ["properties", "patternProperties"];

/// Many references can lead to one large thing, of which each has a copy.
const MAX_BYTES: usize = 512 << 10;

/// `part`, with a copy of each thing in `root` that it refers to.
pub(super) fn schema(part: &Value, root: &Value) -> Result<Value, String> {
    let mut uris = Map::new();
    let mut whole = if part.is_object() { part.clone() } else { json!({"allOf": [part]}) };
    redirect(&mut whole, &mut uris);
    let (mut definitions, mut bytes) = (Map::new(), 0);
    let mut pending: Vec<String> = uris.keys().cloned().collect();
    while let Some(uri) = pending.pop() {
        let target = resolve(root, &uri)?;
        bytes += target.to_string().len();
        if bytes > MAX_BYTES {
            return Err(format!("one value refers to more than {} KiB", MAX_BYTES >> 10));
        }
        let (mut target, known) = (target.clone(), uris.len());
        redirect(&mut target, &mut uris);
        pending.extend(uris.keys().skip(known).cloned());
        definitions.insert(uris[&uri].to_string(), target);
    }
    if !definitions.is_empty() {
        whole["$defs"] = definitions.into();
    }
    Ok(whole)
}

/// Points each reference at the definition whose number it is given in `uris`.
fn redirect(schema: &mut Value, uris: &mut Map<String, Value>) {
    let fields = match schema {
        Value::Array(all) => return all.iter_mut().for_each(|one| redirect(one, uris)),
        Value::Object(fields) => fields,
        _ => return,
    };
    fields.retain(|key, _| !["$defs", "definitions", "$id"].contains(&&**key));
    for (key, value) in fields {
        match (&**key, value) {
            ("$ref", Value::String(uri)) => {
                let next = uris.len();
                *uri = format!("#/$defs/{}", uris.entry(&**uri).or_insert(next.into()));
            }
            ("const" | "enum" | "default" | "examples", _) => {}
            (key, Value::Object(named)) if OF_NAMES.contains(&key) => {
                named.values_mut().for_each(|one| redirect(one, uris));
            }
            (_, value) => redirect(value, uris),
        }
    }
}
