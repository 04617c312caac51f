//! Refuses at once, and by an exact count, the schemas that are known to cost llguidance too much.
//!
//! This is no bound: the limits of the process that compiles are. It spares a schema the wait for
//! those, and names the cause better.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::pattern;
use crate::branches::resolve;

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

/// The classes as wide as Unicode that patterns may fold, over all of a request's schemas.
const MAX_FOLDED: u64 = 32;

pub(super) fn check(schemas: &[Value]) -> Result<(), String> {
    schemas.iter().try_for_each(check_one)?;
    if schemas.iter().map(folded).sum::<u64>() > MAX_FOLDED * pattern::WIDEST {
        return Err(format!(
            "it is over the limit of {MAX_FOLDED} Unicode classes that ignore case"
        ));
    }
    if schemas.iter().any(|schema| any(schema, &has_dead_end)) {
        return Err("its `patternProperties` match only names in `properties`, so no property \
                    could follow a comma: move those schemas into `properties`"
            .into());
    }
    Ok(())
}

/// llguidance allows a comma for the sake of a pattern, even if no name is left for it to match.
fn has_dead_end(node: &Value) -> bool {
    let Some(patterns) = node["patternProperties"].as_object() else { return false };
    let mut usable = patterns.iter().filter(|(_, schema)| **schema != false).peekable();
    let is_listed = |name: &String| node["properties"].get(name).is_some();
    node["additionalProperties"] == false
        && usable.peek().is_some()
        && usable.all(|(it, _)| pattern::matches(it).is_some_and(|all| all.iter().all(is_listed)))
}

fn folded(node: &Value) -> u64 {
    let keys = node["patternProperties"].as_object().into_iter().flat_map(|fields| fields.keys());
    let patterns = keys.map(String::as_str).chain(node["pattern"].as_str());
    patterns.map(pattern::folded).chain(children(node).map(folded)).sum()
}

fn check_one(schema: &Value) -> Result<(), String> {
    let mut walk = Walk { root: schema, sizes: HashMap::new(), targets: Vec::new(), levels: 0 };
    walk.reference("#")?;
    check_loops(walk.targets)?;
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
    /// What each reference points to, after all that it refers to in turn.
    targets: Vec<(&'a str, &'a Value)>,
    levels: usize,
}

impl<'a> Walk<'a> {
    fn reference(&mut self, uri: &'a str) -> Result<usize, String> {
        if let Some(&size) = self.sizes.get(uri) {
            return Ok(size);
        }
        let target = resolve(self.root, uri)?;
        self.levels += depth(target);
        if self.levels > MAX_LEVELS {
            return Err(format!("its definitions together nest more than {MAX_LEVELS} levels"));
        }
        self.sizes.insert(uri, 1);
        let size = self.size(target)?;
        self.sizes.insert(uri, size);
        self.targets.push((uri, target));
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

/// llguidance would find a reference that leads only to itself when a reply had got that far.
fn check_loops(mut open: Vec<(&str, &Value)>) -> Result<(), String> {
    let mut sound = HashSet::new();
    while let Some(&(uri, _)) = open.first() {
        let before = open.len();
        open.retain(|&(uri, target)| !(can_begin(target, &sound) && sound.insert(uri)));
        if open.len() == before {
            return Err(format!("no text can satisfy `$ref` {uri:.99}: it leads only into a loop"));
        }
    }
    Ok(())
}

/// Whether a value of this schema has a first character, given the references whose values have.
fn can_begin(node: &Value, sound: &HashSet<&str>) -> bool {
    let can = |member| can_begin(member, sound);
    let one_can = |list: &Value| {
        children(list).next().is_none() || children(list).any(|it| can_begin(it, sound))
    };
    node["$ref"].as_str().is_none_or(|uri| sound.contains(uri))
        && children(&node["allOf"]).all(can)
        && one_can(&node["anyOf"])
        && one_can(&node["oneOf"])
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
