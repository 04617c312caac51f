//! Which of a model's matrices a checkpoint holds quantised, and how.

use plimsoll_ir::{Element, Packing, Scales, Stored, matches, tensor_name};
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::tensors::Tensor;

/// A spec's `matrices`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quantisation {
    /// The format of the matrices for which `Tensor::is_quantised` holds.
    pub stored: Option<Stored>,
    /// Patterns for the modules among those that are floats, and for others that are not.
    pub except: Vec<String>,
    pub also: Vec<String>,
}

impl Quantisation {
    /// The word for its format in a spec.
    pub fn name(&self) -> &'static str {
        self.stored.map_or("float", word)
    }

    /// Patterns for the scales of activations and of the cache, which stay unquantised.
    pub fn unread(&self) -> impl Iterator<Item = String> + use<> {
        let endings =
            "input_scale input_scale_ub activation_scale q_scale k_scale v_scale kv_scale";
        let endings = if self.stored.is_some() { endings } else { "" };
        endings.split_whitespace().map(|ending| format!("*.{ending}"))
    }
}

fn word(stored: Stored) -> &'static str {
    match stored.packing {
        Packing::Bytes => "fp8",
        Packing::Words => "int4",
        Packing::Awq => "awq",
        Packing::Blocks => "mxfp4",
    }
}

/// A format as a spec spells it, with `more` arguments.
pub(crate) fn spelled(stored: Option<Stored>, more: Vec<String>) -> String {
    let Some((stored, scales)) = stored.and_then(|it| Some((it, it.encoding.scales?))) else {
        return "float".into();
    };
    let group = match scales.columns {
        Scales::WHOLE => "group = row".to_owned(),
        columns => format!("group = {columns}"),
    };
    let own = match (stored.packing, scales.rows) {
        (Packing::Bytes, 1) => vec!["scale = row".into()],
        (Packing::Bytes, Scales::WHOLE) => vec!["scale = tensor".into()],
        (Packing::Bytes | Packing::Blocks, _) => vec![],
        (Packing::Words, _) if scales.element == Element::Bf16 => {
            vec![group, "scales = bf16".into()]
        }
        (Packing::Words | Packing::Awq, _) => vec![group],
    };
    match [own, more].concat().join(", ") {
        arguments if arguments.is_empty() => word(stored).into(),
        arguments => format!("{}({arguments})", word(stored)),
    }
}

/// Whether `pattern` is some consecutive dotted parts of `module`. `*` stands for any text.
pub(crate) fn names(pattern: &str, module: &str) -> bool {
    matches(&format!("*.{pattern}.*"), &format!(".{module}."))
}

/// The module that a matrix's tensor belongs to.
fn module(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

impl Model {
    /// Whether the matrix with this template for a name is of a kind that formats cover. A small
    /// error in the others changes much, such as which experts or keys are read.
    pub fn is_usually_quantised(&self, name: &str) -> bool {
        let is_it = |&tensor: &Tensor| self.tensors.stem(tensor) == module(name);
        !Tensor::ALL.iter().filter(|tensor| !tensor.is_quantised()).any(is_it)
    }

    /// How the checkpoint holds that matrix in a layer. A layer's experts are all alike.
    pub fn stored(&self, name: &str, layer: usize) -> Option<Stored> {
        let Quantisation { stored, except, also } = &self.matrices;
        let stored = (*stored)?;
        let own = tensor_name(module(name), layer, 0);
        let is_in = |patterns: &[String]| patterns.iter().any(|pattern| names(pattern, &own));
        let is_covered = match stored.packing {
            _ if self.tensors.stem(Tensor::Embedding) == module(name) => false,
            Packing::Blocks if name.ends_with(".weight") => false,
            Packing::Bytes | Packing::Words | Packing::Awq | Packing::Blocks => {
                self.is_usually_quantised(name) || is_in(also)
            }
        };
        (is_covered && !is_in(except)).then_some(stored)
    }

    /// The tensors that the lists of `matrices` name in a layer. Layers that differ in these may
    /// differ in their matrices' formats.
    pub fn exceptions(&self, layer: usize) -> Vec<(usize, Tensor)> {
        let lists = [&self.matrices.except, &self.matrices.also].into_iter().enumerate();
        let named = |(list, patterns): (usize, &Vec<String>)| {
            let is_named = |&tensor: &Tensor| {
                let own = tensor_name(&self.tensors.stem(tensor), layer, 0);
                patterns.iter().any(|pattern| names(pattern, &own))
            };
            Vec::from_iter(Tensor::ALL.iter().copied().filter(is_named).map(|it| (list, it)))
        };
        lists.filter(|(_, patterns)| !patterns.is_empty()).flat_map(named).collect()
    }
}
