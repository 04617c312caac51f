//! The lists `except` and `also`: from the tensors if they are at hand, or else from the files'.

use std::collections::{BTreeMap, BTreeSet};

use plimsoll_ir::{Packing, Stored, tensor_name};

use crate::diagnostic::clipped;
use crate::model::{Attention, Ffn, Keys, Layer, Model};
use crate::quantisation::names;
use crate::tensors::Tensor;

/// `except` and `also`, or why they cannot be written.
type Lists = Result<[BTreeSet<String>; 2], String>;

pub(super) fn by_tensors(
    model: &Model,
    stored: Option<Stored>,
    tensors: &BTreeMap<String, String>,
) -> Lists {
    let is_quantised = |module: &str| {
        let endings = [".weight", "", ".weight_packed", "_packed", ".qweight", "_blocks"];
        let dtype = endings.iter().find_map(|ending| tensors.get(&format!("{module}{ending}")))?;
        Some(!["BF16", "F16", "F32"].contains(&&**dtype))
    };
    let mut lists = [BTreeSet::new(), BTreeSet::new()];
    for &tensor in Tensor::ALL {
        let stem = model.tensors.stem(tensor);
        let found = |layer| Some((layer, is_quantised(&tensor_name(&stem, layer, 0))?));
        let found: Vec<_> = (0..model.layers.len()).filter_map(found).collect();
        if let Some((layer, _)) = found.iter().find(|(_, is_quantised)| *is_quantised)
            && (stored.is_none() || tensor == Tensor::Embedding)
        {
            let why = if stored.is_none() { "no file says how" } else { "it must be floats" };
            return Err(format!("{} is quantised, but {why}", tensor_name(&stem, *layer, 0)));
        }
        let is_stack = !tensors.contains_key(&tensor_name(
            &format!("{stem}.weight"),
            found.first().map_or(0, |it| it.0),
            0,
        ));
        let usual = tensor.is_quantised()
            && (is_stack || stored.is_none_or(|it| it.packing != Packing::Blocks));
        let odd: Vec<_> = found.iter().filter(|(_, is_quantised)| *is_quantised != usual).collect();
        let (list, stem) = (&mut lists[usize::from(!usual)], stem.replace("{expert}", "*"));
        if odd.len() == found.len() {
            list.extend(odd.first().map(|_| stem.replace("{layer}", "*")));
        } else {
            list.extend(odd.iter().map(|(layer, _)| tensor_name(&stem, *layer, 0)));
        }
    }
    Ok(lists)
}

/// Keeps those of `ignored` that name a matrix that would otherwise be quantised.
pub(super) fn by_name(model: &Model, ignored: &[String], covers_all: bool) -> Lists {
    let mut patterns = BTreeSet::new();
    for entry in ignored {
        match entry.strip_prefix("re:") {
            None => _ = patterns.insert(entry.trim_matches('.').to_owned()),
            Some(expression) => patterns.extend(globs(expression).ok_or_else(|| {
                let entry = clipped(&format!("{entry:?}"));
                format!("the pattern {entry} is not understood; import the folder with its weights")
            })?),
        }
    }
    let is_ignored = |stem: &String| {
        let mut modules = (0..model.layers.len()).map(|layer| tensor_name(stem, layer, 0));
        modules.any(|module| patterns.iter().any(|pattern| names(pattern, &module)))
    };
    let others = other_linears(model).into_iter().filter(|_| covers_all);
    let others = others.map(|it| model.tensors.stem(it)).filter(|stem| !is_ignored(stem));
    let also = others.map(|stem| stem.replace("{layer}", "*")).collect();

    let layers = 0..model.layers.len();
    let stems = Tensor::ALL.iter().filter(|it| it.is_quantised()).map(|&it| model.tensors.stem(it));
    let modules: Vec<_> = stems
        .flat_map(|stem| layers.clone().map(move |layer| tensor_name(&stem, layer, 0)))
        .collect();
    patterns.retain(|pattern| {
        let literal = pattern.split('*').max_by_key(|part| part.len()).unwrap_or_default();
        modules.iter().any(|module| module.contains(literal) && names(pattern, module))
    });
    // What is named in every layer is named once.
    for first in patterns.clone().into_iter().filter(|pattern| pattern.contains("layers.0.")) {
        let of = |layer: &str| first.replacen("layers.0.", &format!("layers.{layer}."), 1);
        let each: Vec<_> = layers.clone().map(|layer| of(&layer.to_string())).collect();
        if each.iter().all(|pattern| patterns.contains(pattern)) {
            each.iter().for_each(|pattern| _ = patterns.remove(pattern));
            patterns.insert(of("*"));
        }
    }
    Ok([patterns, also])
}

/// The model's matrices that transformers makes `Linear` modules, and that a format leaves out.
fn other_linears(model: &Model) -> BTreeSet<Tensor> {
    let of_layer = |layer: &Layer| {
        let is_delta = matches!(layer.attention, Attention::DeltaNet(_));
        [
            (Tensor::Head, !model.tied_head),
            (Tensor::DeltaStep, is_delta),
            (Tensor::DeltaStrength, is_delta),
            (Tensor::IndexWeights, matches!(layer.attention.keys(), Keys::Indexed(_))),
            (Tensor::SharedWeight, matches!(layer.ffn, Ffn::Experts(it) if it.shared_gate)),
        ]
    };
    model
        .layers
        .iter()
        .flat_map(of_layer)
        .filter_map(|(tensor, has)| has.then_some(tensor))
        .collect()
}

/// Patterns for the modules whose names a simple regular expression matches the start of.
fn globs(expression: &str) -> Option<Vec<String>> {
    const MOST: usize = 256;
    let (mut rest, mut globs) = (expression.trim_start_matches('^'), vec![String::new()]);
    while !rest.is_empty() && rest != "$" {
        let wild = [".*", ".+", "\\d+", "[0-9]+"].iter().find_map(|any| rest.strip_prefix(any));
        let choices: Vec<String>;
        (choices, rest) = match (wild, rest.strip_prefix('(')) {
            (Some(rest), _) => (vec!["*".into()], rest),
            (None, Some(group)) => {
                let (choices, rest) = group.trim_start_matches("?:").split_once(')')?;
                (choices.split('|').map(literal).collect::<Option<_>>()?, rest)
            }
            (None, None) => {
                let length = if rest.starts_with("[.]") {
                    3
                } else {
                    1 + usize::from(rest.starts_with('\\'))
                };
                let (one, rest) = rest.split_at_checked(length)?;
                (vec![literal(one)?], rest)
            }
        };
        if globs.len() * choices.len() > MOST {
            return None;
        }
        let joined =
            |start: &String| Vec::from_iter(choices.iter().map(|it| format!("{start}{it}")));
        globs = globs.iter().flat_map(joined).collect();
    }
    let is_open = |glob: &String| rest.is_empty() && !glob.ends_with('*');
    Some(globs.into_iter().map(|glob| if is_open(&glob) { glob + "*" } else { glob }).collect())
}

/// Text with no operator in it. A bare dot is taken for itself.
fn literal(text: &str) -> Option<String> {
    let text = text.replace("\\.", ".").replace("[.]", ".");
    text.chars().all(|found| found.is_ascii_alphanumeric() || "._-".contains(found)).then_some(text)
}
