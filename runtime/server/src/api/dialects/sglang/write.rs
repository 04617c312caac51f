//! `/generate`'s object. Each event of a stream is that object so far.

use serde_json::{Value, json};

use crate::api::dialects::{Dialect, openai};
use crate::api::error::ApiError;
use crate::api::run::{End, Part, Reason, Score, Usage};
use crate::api::wire::logprobs::{self, Each};
use crate::api::wire::{ENTRY_BYTES, Events, Object, Reply};

pub(super) struct Generate {
    /// There is a list of prompts, or more than one choice.
    is_list: bool,
    /// From where each prompt's scores are wanted, and whether with their tokens' text.
    starts: Vec<Option<usize>>,
    with_text: bool,
    /// The tokens from one event to the next.
    interval: usize,
    /// Each choice of a stream, so far, and what they hold together.
    kept: Vec<Part>,
    kept_bytes: usize,
}

impl Dialect for Generate {
    fn whole(&self, reply: &Reply, first: &Part, _: Usage) -> Option<Object> {
        (!self.is_list).then(|| self.choice(reply, 0, first))
    }

    fn choice(&self, reply: &Reply, index: usize, part: &Part) -> Object {
        self.fill(Object::new(), reply, index, part)
    }

    fn open(&mut self, reply: &Reply, _: &mut Events) {
        self.kept = reply.job.choices().map(|_| Part::default()).collect();
    }

    fn part(&mut self, reply: &Reply, index: usize, mut part: Part, _: Usage, out: &mut Events) {
        let kept = &mut self.kept[index];
        self.kept_bytes -= bytes(kept);
        kept.delta.content.push_str(&part.delta.content);
        kept.token_ids.extend(&part.token_ids);
        kept.scores.append(&mut part.scores);
        kept.prompt_scores.append(&mut part.prompt_scores);
        kept.end = part.end;

        let is_due = (kept.token_ids.len().saturating_sub(1)).is_multiple_of(self.interval);
        if kept.end.is_some() || is_due && !part.token_ids.is_empty() {
            let head = Object::new().with_some("index", self.is_list.then_some(index));
            out.send(None, head, |head| self.fill(head, reply, index, &self.kept[index]));
        }
        if self.kept[index].end.is_some() {
            self.kept[index] = Part::default();
        }
        self.kept_bytes += bytes(&self.kept[index]);
    }

    fn close(&mut self, _: &Reply, _: Usage, out: &mut Events) {
        out.done();
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Events) {
        out.send_fixed(None, &openai::error(error).1.to_string());
        out.done();
    }

    fn held_bytes(&self) -> usize {
        size_of_val(&*self.starts) + size_of_val(&*self.kept) + self.kept_bytes
    }

    fn repeated_bytes(&self, next: Option<(usize, &Part)>) -> usize {
        next.and_then(|(index, _)| self.kept.get(index)).map_or(0, |kept| {
            bytes(kept)
                + ENTRY_BYTES * (Score::entries(&kept.scores) + Score::entries(&kept.prompt_scores))
        })
    }
}

fn bytes(kept: &Part) -> usize {
    let scores = Score::list_bytes(&kept.scores) + Score::list_bytes(&kept.prompt_scores);
    kept.delta.content.capacity() + kept.token_ids.capacity() * size_of::<u32>() + scores
}

impl Generate {
    pub fn new(
        is_list: bool,
        starts: Vec<Option<usize>>,
        with_text: bool,
        interval: usize,
    ) -> Self {
        let (interval, kept) = (interval.max(1), Vec::new());
        Generate { is_list, starts, with_text, interval, kept, kept_bytes: 0 }
    }

    fn fill(&self, object: Object, reply: &Reply, index: usize, part: &Part) -> Object {
        let (place, end) = (reply.job.place(index), part.end.as_ref());
        let mut meta = Object::new()
            .with("id", reply.job.name(place, &reply.request_id))
            .with("finish_reason", end.map(finish_reason))
            .with("prompt_tokens", reply.job.prompts[place].ids.len())
            .with("completion_tokens", part.token_ids.len())
            .with("cached_tokens", end.map_or(0, |end| end.used.cached))
            .with_some("e2e_latency", end.map(|_| reply.arrived.elapsed().as_secs_f64()));
        if reply.job.options.logprobs.is_some() {
            let wanted = self.starts[place].and_then(|start| part.prompt_scores.get(start..));
            let input = ["input_token_logprobs", "input_top_logprobs"];
            meta = self.with_scores(meta, input, wanted.unwrap_or_default(), 1, reply);
            let output = ["output_token_logprobs", "output_top_logprobs"];
            meta = self.with_scores(meta, output, &part.scores, 0, reply);
        }
        let object = object.with("text", &part.delta.content).with("output_ids", &part.token_ids);
        object.with_object("meta_info", meta)
    }

    /// Lists of `[logprob, token id, text]`. As in SGLang, a prompt's list starts with one `blank`
    /// entry, wherever it starts.
    fn with_scores(
        &self,
        meta: Object,
        [chosen, likeliest]: [&'static str; 2],
        scores: &[Score],
        blank: usize,
        reply: &Reply,
    ) -> Object {
        let entry = |id: u32, logprob: Option<f32>| {
            let text = self.with_text.then(|| String::from_utf8_lossy(reply.tokenizer().bytes(id)));
            (logprob.map(logprobs::exact), id, text)
        };
        let scores = scores.iter().enumerate().map(|(at, score)| (score, at >= blank));
        let own =
            scores.clone().map(|(it, is_shown)| entry(it.id, it.logprob.filter(|_| is_shown)));
        let top = scores.map(|(score, is_shown)| {
            is_shown.then(|| Each(score.top.iter().map(|&(id, logprob)| entry(id, Some(logprob)))))
        });
        let has_top = reply.job.options.logprobs > Some(0);
        meta.with(chosen, Each(own)).with_some(likeliest, has_top.then_some(Each(top)))
    }
}

fn finish_reason(end: &End) -> Value {
    match end.reason {
        Reason::Stop | Reason::ToolCalls => json!({"type": "stop", "matched": end.stop}),
        Reason::Length => json!({"type": "length", "length": end.used.completion}),
        Reason::Abort => {
            json!({"type": "abort", "message": "Aborted", "status_code": null, "err_type": null})
        }
    }
}
