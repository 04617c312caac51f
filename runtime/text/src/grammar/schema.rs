//! Bounds what a schema can cost, where llguidance's own limits do not.
//!
//! It follows references by recursion and may copy their targets, so a small schema could overflow
//! the stack or fill memory, and either would end the process.

use std::collections::HashMap;

use serde_json::Value;

/// The nesting of the schema and of everything that it refers to, added up. No chain of
/// references, in whatever order they are followed, can go deeper.
pub(super) const MAX_LEVELS: usize = 2_048;

/// The JSON values in the schema once each reference, other than a recursive one, is written out.
const MAX_EXPANDED: usize = 200_000;

/// Compiling an object or a tuple takes time that grows with the square of its length.
const MAX_MEMBERS: usize = 500;
const LISTS: [&str; 6] =
    ["properties", "required", "prefixItems", "patternProperties", "allOf", "oneOf"];

/// The largest magnitudes that llguidance's integer arithmetic can take.
const MAX_NUMBERS: [(&str, f64); 5] = [
    ("minimum", 1e18),
    ("maximum", 1e18),
    ("exclusiveMinimum", 1e18),
    ("exclusiveMaximum", 1e18),
    ("multipleOf", 1e6),
];

pub(super) fn check(schema: &Value) -> Result<(), String> {
    let mut walk = Walk { root: schema, sizes: HashMap::new(), levels: 0 };
    walk.reference("#")?;
    let is_draft_4 = |node: &Value| node["$schema"].as_str().is_some_and(|it| it.contains("-04"));
    let id = if any(schema, &is_draft_4) { ["$id", "id"] } else { ["$id"; 2] };
    let rebases = |node: &Value| id.iter().any(|key| node[key].is_string());
    if walk.sizes.len() > 1 && children(schema).any(|child| any(child, &rebases)) {
        return Err("`$ref` cannot be used together with a nested `$id`".into());
    }
    Ok(())
}

struct Walk<'a> {
    root: &'a Value,
    /// Each reference's expanded size; 1 while it is being measured.
    sizes: HashMap<&'a str, usize>,
    levels: usize,
}

impl<'a> Walk<'a> {
    fn reference(&mut self, uri: &'a str) -> Result<usize, String> {
        if let Some(&size) = self.sizes.get(uri) {
            return Ok(size);
        }
        let pointer = uri.strip_prefix('#').and_then(percent_decoded);
        let target = pointer.and_then(|pointer| self.root.pointer(&pointer));
        let target = target.ok_or_else(|| format!("`$ref` {uri:.99} points to nothing in it"))?;
        self.levels += depth(target);
        if self.levels > MAX_LEVELS {
            return Err(format!("its definitions together nest more than {MAX_LEVELS} levels"));
        }
        self.sizes.insert(uri, 1);
        let size = self.size(target)?;
        self.sizes.insert(uri, size);
        Ok(size)
    }

    fn size(&mut self, node: &'a Value) -> Result<usize, String> {
        check_keywords(node)?;
        let mut size = node["$ref"].as_str().map_or(Ok(1), |uri| self.reference(uri))?;
        for child in children(node) {
            size += self.size(child)?;
            if size > MAX_EXPANDED {
                return Err(format!("its references expand to more than {MAX_EXPANDED} values"));
            }
        }
        Ok(size)
    }
}

fn check_keywords(node: &Value) -> Result<(), String> {
    if let Some(list) = LISTS.iter().find(|list| children(&node[list]).count() > MAX_MEMBERS) {
        return Err(format!("`{list}` has more than {MAX_MEMBERS} members"));
    }
    for (keyword, limit) in MAX_NUMBERS {
        if node[keyword].as_f64().is_some_and(|number| number.abs() > limit) {
            return Err(format!("`{keyword}` is beyond ±{limit:e}"));
        }
    }
    Ok(())
}

fn children(node: &Value) -> impl Iterator<Item = &Value> {
    let fields = node.as_object().into_iter().flat_map(|fields| fields.values());
    fields.chain(node.as_array().into_iter().flatten())
}

fn depth(node: &Value) -> usize {
    children(node).map(|child| depth(child) + 1).max().unwrap_or(0)
}

fn any(node: &Value, test: &dyn Fn(&Value) -> bool) -> bool {
    test(node) || children(node).any(|child| any(child, test))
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
