//! One model's formats, as the patterns that its replies are searched for.

use std::collections::BTreeMap;

use crate::Tokenizer;
use crate::format::{Body, CallFormat, Pattern, ReasoningFormat};
use crate::vocabulary::Kind;

/// In all of it, special tokens are sealed.
pub(crate) struct Syntax {
    /// What starts reasoning, and what ends it or starts the answer.
    pub(super) opens: Vec<Pattern>,
    pub(super) closes: Vec<Pattern>,
    pub(super) recurs: bool,
    /// What comes before a call's body: anywhere, and only after another call.
    pub(super) openings: Vec<Pattern>,
    pub(super) further: Vec<Pattern>,
    /// What may come after a body.
    pub(super) closings: Vec<Pattern>,
    pub(super) is_bare: bool,
    pub(super) body: BodySyntax,
    /// The special tokens in all that, by id.
    of_reasoning: BTreeMap<u32, String>,
    of_calls: BTreeMap<u32, String>,
}

pub(super) enum BodySyntax {
    Object,
    Json,
    Pairs(PairSyntax),
    Relaxed(RelaxedSyntax),
}

pub(super) struct PairSyntax {
    pub head: Pattern,
    pub text_head: Option<Pattern>,
    pub close: Pattern,
    pub pad: &'static str,
    pub end: String,
}

pub(super) struct RelaxedSyntax {
    pub quote: String,
    pub tail: String,
}

impl Syntax {
    pub fn new(
        calls: &CallFormat,
        reasoning: Option<&ReasoningFormat>,
        tokenizer: &Tokenizer,
    ) -> Syntax {
        let mut sealer = Sealer { tokenizer, found: BTreeMap::new() };
        let (mut opens, mut closes) = (Vec::new(), Vec::new());
        if let Some(format) = reasoning {
            opens = sealer.patterns([format.open].iter().chain(format.other_opens));
            closes = sealer.patterns(format.other_closes.iter().chain([&format.close]));
        }
        let of_reasoning = std::mem::take(&mut sealer.found);

        let heads_after = |lead: &str| -> Vec<String> {
            calls.heads.iter().map(|head| format!("{lead}{head}")).collect()
        };
        let mut openings = sealer.patterns(heads_after(&[calls.trigger, calls.first].concat()));
        openings.extend(sealer.patterns(calls.slips));
        let mut closings = sealer.patterns([calls.tail, calls.last]);
        closings.retain(|closing| !closing.is_blank());
        let body = match &calls.body {
            Body::Object { .. } => BodySyntax::Object,
            Body::Json => BodySyntax::Json,
            Body::Pairs(pairs) => BodySyntax::Pairs(PairSyntax {
                head: sealer.pattern(pairs.head),
                text_head: pairs.text_head.map(|head| sealer.pattern(head)),
                close: sealer.pattern(pairs.close),
                pad: pairs.pad,
                end: sealer.text(pairs.end),
            }),
            Body::Relaxed { quote } => BodySyntax::Relaxed(RelaxedSyntax {
                quote: sealer.text(quote),
                tail: sealer.text(calls.tail),
            }),
        };
        Syntax {
            further: sealer.patterns(calls.next.map(heads_after).unwrap_or_default()),
            recurs: reasoning.is_some_and(|format| format.recurs),
            is_bare: calls.is_bare(),
            of_calls: sealer.found,
            of_reasoning,
            opens,
            closes,
            openings,
            closings,
            body,
        }
    }

    /// The marker of a special token that the parser must be told of.
    pub fn special(&self, id: u32, with_calls: bool) -> Option<&str> {
        let of_calls = || self.of_calls.get(&id).filter(|_| with_calls);
        self.of_reasoning.get(&id).or_else(of_calls).map(String::as_str)
    }

    /// Whether special tokens set its reasoning apart.
    pub fn has_special_reasoning(&self) -> bool {
        !self.of_reasoning.is_empty()
    }
}

struct Sealer<'a> {
    tokenizer: &'a Tokenizer,
    found: BTreeMap<u32, String>,
}

impl Sealer<'_> {
    fn text(&mut self, text: &str) -> String {
        self.tokenizer.controls().sealed(text, |control| {
            let is_special = self.tokenizer.vocabulary.kind(control.id) == Kind::Special;
            self.found.extend(is_special.then(|| (control.id, control.marker.clone())));
            is_special
        })
    }

    fn pattern(&mut self, notation: &str) -> Pattern {
        Pattern::new(notation).with_texts(|text| self.text(text))
    }

    fn patterns(&mut self, all: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Pattern> {
        all.into_iter().map(|notation| self.pattern(notation.as_ref())).collect()
    }
}
