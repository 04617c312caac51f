//! A response, and the events that build one.

use std::ops::Range;

use super::items::{Item, Kind};
use super::toolset::{Known, Names};
use crate::api::dialects::{Dialect, openai};
use crate::api::error::ApiError;
use crate::api::run::{Part, Piece, Reason, Score, Usage};
use crate::api::wire::{ENTRY_BYTES, Events, Object, Reply};

/// An item's or a name's place in its list, and its own fields.
const ITEM_BYTES: usize = 512;

pub(super) struct Responses {
    /// What the response repeats of its request.
    echo: Object,
    names: Names,
    /// A stream's items. Its last events repeat them all.
    items: Vec<Kept>,
    /// Whether the last item is yet to be declared done.
    is_open: bool,
    /// What the items before the last hold.
    earlier_bytes: usize,
    /// Each token's score, if they were asked for. Those from `sent` on wait for an event of text.
    scores: Vec<Score>,
    sent: usize,
    is_cut: bool,
    sequence: usize,
}

struct Kept {
    kind: Kind,
    text: String,
    scores: Range<usize>,
}

impl Dialect for Responses {
    fn whole<'a>(&self, reply: &Reply, first: &'a Part, used: Usage) -> Option<Object> {
        let nothing = first.delta.is_empty().then_some(Piece::Text(""));
        let item = |piece: Piece<'a>| Some((Kind::of(piece, &self.names)?, piece.text()));
        let kinds: Vec<_> = first.pieces().chain(nothing).filter_map(item).collect();
        let items = kinds.iter().enumerate().map(|(index, (kind, text))| Item {
            reply,
            index,
            kind,
            text,
            scores: &first.scores,
        });
        Some(self.ended(reply, items.collect(), first.reason() == Some(Reason::Length), used))
    }

    fn open(&mut self, reply: &Reply, out: &mut Events) {
        for name in ["created", "in_progress"] {
            let response = head(self.echo.clone(), reply, "in_progress").with("error", ());
            let response = response.with("incomplete_details", ()).with_list("output", []);
            let event = self.event(name);
            send(out, event, |it| it.with_object("response", response.with("usage", ())));
        }
    }

    fn part(&mut self, reply: &Reply, _: usize, mut part: Part, _: Usage, out: &mut Events) {
        self.scores.append(&mut part.scores);
        self.is_cut = part.reason() == Some(Reason::Length);
        for piece in part.pieces() {
            let text = piece.text();
            if let Some(kind) = self.begun_by(piece) {
                self.begin(reply, kind, out);
            }
            let Some(item) = self.items.last_mut() else { continue };
            item.text.push_str(text);
            if !matches!(item.kind, Kind::Call { is_custom: true, .. }) {
                self.send_delta(reply, text, out);
            }
        }
    }

    fn close(&mut self, reply: &Reply, used: Usage, out: &mut Events) {
        if self.items.is_empty() {
            self.begin(reply, Kind::Message, out);
        }
        let status = status(self.is_cut);
        self.finish_item(reply, status, out);
        let event = self.event(status);
        let items = (0..self.items.len()).map(|index| self.item(reply, index)).collect();
        let response = self.ended(reply, items, self.is_cut, used);
        send(out, event, |it| it.with_object("response", response));
    }

    /// Some clients act on the first of these events, and others wait for the second.
    fn fail(&mut self, reply: &Reply, error: &ApiError, out: &mut Events) {
        let ApiError { code, message, param, .. } = error;
        let whole = &openai::error(error).1["error"];
        let first = Object::new().with("type", "error").with("sequence_number", self.sequence);
        let first = first.with("code", code).with("message", message).with("param", param);
        out.send_fixed(Some("error"), &first.with("error", whole).end());
        self.sequence += 1;
        let (name, event) = self.event("failed");
        let response = head(Object::new(), reply, "failed").with("error", whole);
        let event = event.with_object("response", response.with_list("output", []));
        out.send_fixed(Some(&name), &event.end());
    }

    fn held_bytes(&self) -> usize {
        let last = self.items.last().map_or(0, Kept::bytes);
        let names = self.names.len() * (ITEM_BYTES + size_of::<(String, Known)>());
        2 * self.echo.size() + names + self.earlier_bytes + last + Score::list_bytes(&self.scores)
    }

    /// An item is repeated only once it is done.
    fn repeated_bytes(&self, next: Option<(usize, &Part)>) -> usize {
        let goes_on = next
            .is_some_and(|(_, part)| !part.pieces().any(|piece| self.begun_by(piece).is_some()));
        if goes_on { 0 } else { self.held_bytes() + ENTRY_BYTES * Score::entries(&self.scores) }
    }
}

impl Kept {
    fn bytes(&self) -> usize {
        let name = if let Kind::Call { name, .. } = &self.kind { name.len() } else { 0 };
        ITEM_BYTES + name + self.text.capacity()
    }
}

/// An event's name, and the fields that it starts with.
type Event = (String, Object);

impl Responses {
    pub fn new(echo: Object, names: Names) -> Responses {
        let (items, scores) = Default::default();
        let (is_open, is_cut) = (false, false);
        Responses {
            echo,
            names,
            items,
            is_open,
            earlier_bytes: 0,
            scores,
            sent: 0,
            is_cut,
            sequence: 0,
        }
    }

    /// The kind of the item that a piece begins, unless it continues the last.
    fn begun_by(&self, piece: Piece) -> Option<Kind> {
        let last = self.items.last().map(|item| &item.kind);
        Kind::of(piece, &self.names)
            .filter(|it| matches!(piece, Piece::Call(_)) || Some(it) != last)
    }

    fn item<'a>(&'a self, reply: &'a Reply, index: usize) -> Item<'a> {
        let Kept { kind, text, scores } = &self.items[index];
        Item { reply, index, kind, text, scores: &self.scores[scores.clone()] }
    }

    fn last<'a>(&'a self, reply: &'a Reply) -> Item<'a> {
        self.item(reply, self.items.len() - 1)
    }

    fn event(&mut self, name: &str) -> Event {
        let name = format!("response.{name}");
        let head = Object::new().with("type", &name).with("sequence_number", self.sequence);
        self.sequence += 1;
        (name, head)
    }

    /// An event about the last item.
    fn item_event(&mut self, name: &str) -> Event {
        let (name, head) = self.event(name);
        (name, head.with("output_index", self.items.len() - 1))
    }

    /// An event about the text of the last item.
    fn text_event(&mut self, reply: &Reply, name: &str) -> Event {
        let ((name, head), item) = (self.item_event(name), self.last(reply));
        let part = (!matches!(item.kind, Kind::Call { .. })).then_some(0);
        (name, head.with("item_id", item.id()).with_some("content_index", part))
    }

    fn begin(&mut self, reply: &Reply, kind: Kind, out: &mut Events) {
        self.finish_item(reply, "completed", out);
        self.earlier_bytes += self.items.last().map_or(0, Kept::bytes);
        self.items.push(Kept { kind, text: String::new(), scores: self.sent..self.sent });
        self.is_open = true;
        let event = self.item_event("output_item.added");
        send(out, event, |it| it.with_object("item", self.last(reply).object("in_progress")));
        self.send_part(reply, "content_part.added", out);
    }

    fn send_part(&mut self, reply: &Reply, name: &str, out: &mut Events) {
        if let Some(part) = self.last(reply).part() {
            send(out, self.text_event(reply, name), |it| it.with_object("part", part));
        }
    }

    fn send_delta(&mut self, reply: &Reply, text: &str, out: &mut Events) {
        let name = format!("{}.delta", self.last(reply).kind.events().0);
        let (event, new) = (self.text_event(reply, &name), self.take_scores());
        let item = Item { scores: &self.scores[new], ..self.last(reply) };
        send(out, event, |it| item.with_scores(it.with("delta", text)));
    }

    /// Gives the scores that wait to the last item, if it is a message.
    fn take_scores(&mut self) -> Range<usize> {
        let from = self.sent;
        if let Some(item) = self.items.last_mut().filter(|item| item.kind == Kind::Message) {
            (self.sent, item.scores.end) = (self.scores.len(), self.scores.len());
        }
        from..self.sent
    }

    fn finish_item(&mut self, reply: &Reply, status: &str, out: &mut Events) {
        if !std::mem::take(&mut self.is_open) {
            return;
        }
        if let Kind::Call { is_custom: true, .. } = self.last(reply).kind {
            let input = self.last(reply).said().into_owned();
            self.send_delta(reply, &input, out);
        }
        self.take_scores();
        let (name, field) = self.last(reply).kind.events();
        let (event, item) = (self.text_event(reply, &format!("{name}.done")), self.last(reply));
        send(out, event, |it| item.with_scores(it.with(field, item.said())));
        self.send_part(reply, "content_part.done", out);
        let event = self.item_event("output_item.done");
        send(out, event, |it| it.with_object("item", self.last(reply).object(status)));
    }

    /// Only the last item can have been cut short.
    fn ended(&self, reply: &Reply, items: Vec<Item>, is_cut: bool, used: Usage) -> Object {
        let item = |item: &Item| item.object(status(is_cut && item.index + 1 == items.len()));
        let details = is_cut.then(|| serde_json::json!({"reason": "max_output_tokens"}));
        head(self.echo.clone(), reply, status(is_cut))
            .with("error", ())
            .with("incomplete_details", details)
            .with_list("output", items.iter().map(item))
            .with_object("usage", usage(used))
    }
}

fn send(out: &mut Events, (name, head): Event, rest: impl FnOnce(Object) -> Object) {
    out.send(Some(&name), head, rest);
}

fn status(is_cut: bool) -> &'static str {
    if is_cut { "incomplete" } else { "completed" }
}

fn head(object: Object, reply: &Reply, status: &str) -> Object {
    object
        .with("id", format!("resp_{}", reply.request_id))
        .with("object", "response")
        .with("created_at", reply.created)
        .with("model", &reply.job.model)
        .with("status", status)
}

fn usage(used: Usage) -> Object {
    let input = Object::new().with("cached_tokens", used.cached).with("cache_write_tokens", 0);
    Object::new()
        .with("input_tokens", used.prompt)
        .with_object("input_tokens_details", input)
        .with("output_tokens", used.completion)
        .with_object(
            "output_tokens_details",
            Object::new().with("reasoning_tokens", used.reasoning),
        )
        .with("total_tokens", used.prompt + used.completion)
}
