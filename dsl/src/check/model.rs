//! `model` blocks.

use plimsoll_capacity::MAX_CONTEXT;

use super::blocks::{EPSILON, positive};
use super::fields::{Fields, all, check_plain};
use super::layers::layers;
use super::value::Field;
use crate::diagnostic::{Diagnostic, Kind, Report};
use crate::model::{Hub, Model, Rms};
use crate::source::Span;
use crate::syntax::Block;
use crate::tensors::{Tensor, TensorNames};

const MAX_VOCAB: u32 = 1 << 21;
const MAX_HIDDEN: u32 = 1 << 16;

/// A model, and the place that a deployment's errors may point at.
pub(super) struct Defined {
    pub model: Model,
    pub positions: Span,
}

pub(super) fn model(name: &str, block: &Block, report: &Report) -> Option<Defined> {
    let mut fields = Fields::of_blocks(&[block], report);
    let source = fields.optional("source", hub);
    let vocab = fields.required("vocab", |field| field.count(2..=MAX_VOCAB));
    let hidden = fields.required("hidden", |field| field.width(MAX_HIDDEN));
    let positions = fields.required("positions", |field| field.tokens(MAX_CONTEXT.0));
    let norm = fields.required("norm", |field| {
        let (_, mut call) = field.call(&["rms"])?;
        let eps = call.first("eps", |field| field.real(EPSILON));
        let offset = call.or("offset", 0.0, |field| field.real(0.0..=1.0));
        call.finish()?;
        Some(Rms { eps: eps?, offset: offset? })
    });
    let embedding_scale = fields.or("embedding_scale", 1.0, positive);
    let logit_cap = fields.optional("logit_cap", positive);
    let tied_head =
        fields.required("head", |field| field.choice(&[("tied", true), ("untied", false)]));
    let matrices = fields.or("matrices", Default::default(), super::quantisation::matrices);
    let unread =
        fields.or("unread", Vec::new(), |list| list.list(|item| item.text().map(String::from)));
    let tensors = tensor_names(&fields.blocks("tensors"), report);
    let layer_blocks = fields.blocks("layers");
    if layer_blocks.is_empty() && !fields.has_slip_for("layers") {
        report.add(Diagnostic::new(Kind::Missing, block.head, "`model` needs a `layers` block"));
    }
    let layers =
        (!fields.has_slip_for("layers")).then(|| layers(&layer_blocks, block.head, report));
    fields.finish()?;
    let model = Model {
        name: name.into(),
        source: source?,
        vocab: vocab?,
        hidden: hidden?,
        positions: positions?.0,
        norm: norm?,
        embedding_scale: embedding_scale?,
        logit_cap: logit_cap?,
        tied_head: tied_head?,
        matrices: matrices?,
        layers: layers??,
        tensors: tensors?,
        unread: unread?,
    };
    Some(Defined { model, positions: fields.place("positions") })
}

fn hub(field: Field) -> Option<Hub> {
    let (_, mut call) = field.call(&["hub"])?;
    let id = call.first("id", |field| match field.text()? {
        id if Hub::is_id(id) => Some(id),
        _ => field.must_be("a hub id, such as \"HuggingFaceTB/SmolLM2-135M-Instruct\""),
    });
    let revision = call.required("revision", |field| match field.text()? {
        hash if hash.len() == 40 && hash.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
            Some(hash)
        }
        _ => field.report.fail(
            field
                .error(Kind::Value, "`revision` must be a commit's 40 hexadecimal digits")
                .note("a branch or a tag can move")
                .help("`plimsoll import` looks the commit up"),
        ),
    });
    call.finish()?;
    Some(Hub { id: id?.into(), revision: revision?.to_ascii_lowercase() })
}

fn tensor_names(blocks: &[&Block], report: &Report) -> Option<TensorNames> {
    if blocks.is_empty() {
        return Some(TensorNames::default());
    }
    check_plain(blocks, report);
    let mut fields = Fields::of_blocks(blocks, report);
    let names = all(Tensor::ALL.iter().map(|&tensor| {
        let name = |field| Some((tensor, tensor_name(tensor.default_name(), field)?));
        fields.optional(tensor.key(), name)
    }));
    let under = fields.optional("under", |field| tensor_name("model", field));
    let [transposed, interleaved] =
        ["stacks_transposed", "stacks_interleaved"].map(|key| fields.or(key, false, Field::flag));
    fields.finish()?;
    Some(TensorNames {
        own: names?.into_iter().flatten().collect(),
        under: under?,
        stacks_transposed: transposed?,
        stacks_interleaved: interleaved?,
    })
}

/// A name has the placeholders that the default has, and is safe to quote in generated code.
fn tensor_name(default: &str, field: Field) -> Option<String> {
    let name = field.text()?;
    let placeholders = ["{layer}", "{expert}"];
    let has_the_same = |part: &&str| name.matches(part).count() == default.matches(part).count();
    if !placeholders.iter().all(has_the_same) {
        return field.must_be(&format!("a name with the same placeholders as \"{default}\""));
    }
    let rest = placeholders.iter().fold(name.to_string(), |rest, part| rest.replace(part, "0"));
    if !rest.chars().all(|found| found.is_ascii_alphanumeric() || "._-/".contains(found)) {
        return field.must_be("made of letters, digits, `.`, `_`, `-` and `/`");
    }
    if name.ends_with(".weight") {
        return field.must_be("a name without its `.weight`");
    }
    Some(name.into())
}
