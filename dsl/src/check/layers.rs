//! `layers` blocks: which layers each names, and what every layer ends up with.

use std::collections::BTreeSet;

use super::blocks;
use super::fields::{Fields, all};
use super::value::Field;
use crate::diagnostic::{Diagnostic, Kind, Report};
use crate::model::{Attention, Ffn, Keys, Layer, MAX_LAYERS};
use crate::source::Span;
use crate::syntax::number::commas;
use crate::syntax::{Block, Label};

/// The most different layers in one model. Each is compiled on its own.
const MAX_KINDS: usize = 16;

/// Each size has a group of its own, beside the one that keeps every row and one for states.
const MAX_SLIDING_WINDOWS: usize = plimsoll_capacity::MAX_GROUPS - 2;

/// What the blocks so far say of one layer.
#[derive(Clone, Default)]
struct Draft {
    attention: Option<Attention>,
    keys: Option<(Keys, Span)>,
    ffn: Option<Ffn>,
    output_norms: Option<bool>,
    stored_scale: Option<bool>,
}

/// Applies `blocks` in order: a later one overrides the keys that it sets. `model` is their owner.
pub(super) fn layers(blocks: &[&Block], model: Span, report: &Report) -> Option<Vec<Layer>> {
    let ranges: usize = blocks.iter().map(|block| block.labels.len()).sum();
    report.ensure(ranges <= MAX_LAYERS, || {
        let title =
            format!("a model may name at most {} ranges of layers", commas(MAX_LAYERS as u64));
        Diagnostic::new(Kind::Limit, model, title)
    })?;
    let read = all(blocks.iter().map(|block| {
        let (named, draft) = (named_layers(block, report), draft(block, report));
        named.zip(draft)
    }))?;
    let count = read.iter().flat_map(|(named, _)| named).max()? + 1;
    let mut drafts = vec![Draft::default(); count];
    for (named, new) in read {
        for index in named {
            let old = std::mem::take(&mut drafts[index]);
            drafts[index] = Draft {
                attention: new.attention.clone().or(old.attention),
                keys: new.keys.or(old.keys),
                ffn: new.ffn.or(old.ffn),
                output_norms: new.output_norms.or(old.output_norms),
                stored_scale: new.stored_scale.or(old.stored_scale),
            };
        }
    }
    let require =
        |key: &str, is_missing: fn(&Draft) -> bool| match drafts.iter().position(is_missing) {
            Some(index) => {
                let title = format!("layer {index} has no `{key}`");
                let note = "a range leaves out its end: `0..30` is layers 0 to 29";
                report.fail(Diagnostic::new(Kind::Missing, model, title).note(note))
            }
            None => Some(()),
        };
    require("attention", |draft| draft.attention.is_none())?;
    require("ffn", |draft| draft.ffn.is_none())?;

    let mut top_k = None;
    let layers = drafts.iter().map(|draft| layer(draft, &mut top_k, report));
    let layers: Vec<Layer> = layers.collect::<Option<_>>()?;
    let mut kinds = Vec::new();
    for layer in &layers {
        if !kinds.contains(&layer) {
            kinds.push(layer);
        }
        report.ensure(kinds.len() <= MAX_KINDS, || {
            let title = format!("a model may have at most {MAX_KINDS} different kinds of layer");
            Diagnostic::new(Kind::Limit, model, title)
        })?;
    }
    let window = |layer: &Layer| layer.attention.sliding_window();
    let sizes: BTreeSet<u64> = layers.iter().filter_map(window).collect();
    report.ensure(sizes.len() <= MAX_SLIDING_WINDOWS, || {
        let title =
            format!("a model may have at most {MAX_SLIDING_WINDOWS} sizes of `sliding_window`");
        Diagnostic::new(Kind::Limit, model, title)
    })?;
    Some(layers)
}

fn draft(block: &Block, report: &Report) -> Option<Draft> {
    let mut fields = Fields::of_blocks(&[block], report);
    let attention = fields.optional("attention", blocks::attention);
    let keys =
        fields.optional("keys", |field: Field| Some((blocks::keys(field)?, field.value.span)));
    let ffn = fields.optional("ffn", blocks::ffn);
    let [output_norms, stored_scale] =
        ["output_norms", "stored_scale"].map(|key| fields.optional(key, Field::flag));
    fields.finish()?;
    let (output_norms, stored_scale) = (output_norms?, stored_scale?);
    Some(Draft { attention: attention?, keys: keys?, ffn: ffn?, output_norms, stored_scale })
}

/// `top_k` is that of the indexers in earlier layers.
fn layer(draft: &Draft, top_k: &mut Option<u32>, report: &Report) -> Option<Layer> {
    let mut layer = Layer {
        attention: draft.attention.clone()?,
        ffn: draft.ffn?,
        output_norms: draft.output_norms == Some(true),
        stored_scale: draft.stored_scale == Some(true),
    };
    let Some((keys, span)) = draft.keys.filter(|(keys, _)| *keys != Keys::All) else {
        return Some(layer);
    };
    let conflict = |title: String| report.fail(Diagnostic::new(Kind::Conflict, span, title));
    let Attention::Latent(latent) = &mut layer.attention else {
        return conflict("only latent attention can select its keys".into());
    };
    match keys {
        Keys::Shared if top_k.is_none() => {
            return conflict("`shared` needs an earlier layer with an indexer".into());
        }
        Keys::Indexed(indexer) if indexer.head_dim < latent.rope_dim => {
            let least = latent.rope_dim;
            return conflict(format!(
                "the indexer's `head_dim` must be at least `rope_dim`, {least}"
            ));
        }
        Keys::Indexed(indexer) if *top_k.get_or_insert(indexer.top_k) != indexer.top_k => {
            return conflict("all of a model's indexers must have one `top_k`".into());
        }
        _ => latent.keys = keys,
    }
    Some(layer)
}

/// Never empty.
fn named_layers(block: &Block, report: &Report) -> Option<Vec<usize>> {
    let example = "write `layers 0..30`, `layers 0, 5` or `layers 2..30 step 4`";
    report.ensure(!block.labels.is_empty(), || {
        Diagnostic::new(Kind::Missing, block.head, "`layers` needs a range").help(example)
    })?;
    let ranges = all(block.labels.iter().map(|label| {
        let error = |kind, title: &str| Diagnostic::new(kind, label.span(), title);
        let Label::Range { numbers, .. } = label else {
            return report.fail(error(Kind::Syntax, "this is not a range of layers").help(example));
        };
        let number = |index: usize| {
            numbers.get(index).map(|digits| digits.replace('_', "").parse().unwrap_or(usize::MAX))
        };
        let first = number(0)?;
        let (end, step) = (number(1).unwrap_or(first.saturating_add(1)), number(2).unwrap_or(1));
        if end > MAX_LAYERS {
            let title = format!("a model may have at most {} layers", commas(MAX_LAYERS as u64));
            return report.fail(error(Kind::Limit, &title));
        }
        report.ensure(first < end && step > 0, || error(Kind::Value, "this range is empty"))?;
        Some((first..end).step_by(step))
    }))?;
    Some(ranges.into_iter().flatten().collect())
}
