//! JSON values as block-style YAML, in which every string stays a string.

use serde_json::Value;

/// Words that YAML 1.1, which Kubernetes reads, would take for something else.
const RESERVED: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];

/// One document for each object. Keys whose value is null are left out.
pub fn documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{}\n", lines(object).join("\n"))).collect()
}

fn lines(value: &Value) -> Vec<String> {
    let mut out = Vec::new();
    match value {
        Value::Object(entries) if is_block(value) => {
            for (key, value) in entries.iter().filter(|(_, value)| !value.is_null()) {
                let (key, inner) = (scalar(key), lines(value));
                if is_block(value) {
                    out.push(format!("{key}:"));
                    out.extend(inner.iter().map(|line| format!("  {line}")));
                } else {
                    out.push(format!("{key}: {}", inner.concat()));
                }
            }
        }
        Value::Array(items) if is_block(value) => {
            for item in items {
                let markers = std::iter::once("-").chain(std::iter::repeat(" "));
                out.extend(
                    markers.zip(lines(item)).map(|(marker, line)| format!("{marker} {line}")),
                );
            }
        }
        Value::Object(_) => out.push("{}".into()),
        Value::String(text) => out.push(scalar(text)),
        other => out.push(other.to_string()),
    }
    out
}

fn is_block(value: &Value) -> bool {
    match value {
        Value::Object(entries) => entries.values().any(|value| !value.is_null()),
        Value::Array(items) => !items.is_empty(),
        _ => false,
    }
}

/// YAML reads a JSON string of ASCII, which is all that the manifests hold, as the same text.
fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '/')
        && text.chars().all(|found| found.is_ascii_alphanumeric() || "./_-".contains(found))
        && !RESERVED.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_plain { text.into() } else { Value::from(text).to_string() }
}
