//! What a checkpoint calls its tensors. A release has its family's names; a fine-tune may have been
//! saved under another prefix, or with its experts stacked or apart.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::json;

use super::known::STACKS;
use super::{Config, Family};
use crate::syntax::quoted;

pub(crate) struct Naming<'a> {
    family: &'a Family,
    /// What the text model's names start with.
    under: &'a str,
    /// The checkpoint's own, if they are known, with `{layer}` and `{expert}` for numbers.
    templates: Option<BTreeSet<String>>,
}

impl<'a> Naming<'a> {
    pub fn new(family: &'a Family, names: Option<&'a [String]>) -> Naming<'a> {
        let prefixes =
            names.into_iter().flatten().filter_map(|it| it.strip_suffix(".embed_tokens.weight"));
        let found = prefixes.filter(|prefix| prefix.ends_with("model")).min_by_key(|it| it.len());
        let under = found.or(family.wrapper.map(|wrapper| wrapper.under)).unwrap_or("model");
        Naming {
            family,
            under,
            templates: names.map(|names| names.iter().map(|it| template(it)).collect()),
        }
    }

    /// The line for the tensors that a text model does without, if there are any.
    pub fn unread(&self, predictors: Range<usize>) -> Option<String> {
        let layers = predictors.map(|layer| format!("{}.layers.{layer}.*", self.under));
        let predictors =
            self.family.predictor.map_or_else(|| layers.collect(), |own| vec![own.into()]);
        let media = self.family.wrapper.iter().flat_map(|it| it.unread).map(|it| it.to_string());
        let kinds: [(Vec<String>, _); 2] =
            [(predictors, "multi-token prediction"), (media.collect(), "not for text")];
        let (patterns, reasons): (Vec<_>, Vec<_>) =
            kinds.into_iter().filter(|(patterns, _)| !patterns.is_empty()).unzip();
        let patterns: Vec<_> = patterns.iter().flatten().map(|pattern| quoted(pattern)).collect();
        (!patterns.is_empty())
            .then(|| format!("unread = [{}] # {}", patterns.join(", "), reasons.join("; ")))
    }

    /// The lines of a spec's `tensors` block.
    pub fn tensors(&self, config: &Config) -> Vec<String> {
        // Only MXFP4 keeps stacks: other tools quantise experts one by one.
        let is_split =
            !config.refusals("quantization_config.quant_method", &[json!("mxfp4")]).is_empty();
        let usual =
            self.family.names.iter().chain(self.family.wrapper.into_iter().flat_map(|it| it.names));
        let others = STACKS.iter().filter(|_| self.templates.is_some());
        let mut entries: Vec<(&str, String)> = Vec::new();
        for &(key, name) in usual.chain(others) {
            let name = name.replace("{model}", self.under);
            let has_stacks = entries.iter().any(|(key, _)| key.starts_with("stacked"));
            let is_there = match &self.templates {
                _ if name == "true" => has_stacks,
                Some(templates) => {
                    templates.range(name.clone()..).next().is_some_and(|it| it.starts_with(&name))
                }
                None if key.starts_with("stacked") => !is_split,
                None => !(has_stacks && key.starts_with("expert_")),
            };
            if is_there && entries.iter().all(|(known, _)| *known != key) {
                entries.push((key, name));
            }
        }
        let line = |(key, name): (&str, String)| {
            format!("{key} = {}", if name == "true" { name } else { quoted(&name) })
        };
        let under = (self.under != "model").then(|| ("under", self.under.to_owned()));
        under.into_iter().chain(entries).map(line).collect()
    }
}

fn template(name: &str) -> String {
    let mut earlier = "";
    let part = |part| match std::mem::replace(&mut earlier, part) {
        "layers" => "{layer}",
        "experts" if part.parse::<usize>().is_ok() => "{expert}",
        _ => part,
    };
    name.split('.').map(part).collect::<Vec<_>>().join(".")
}
