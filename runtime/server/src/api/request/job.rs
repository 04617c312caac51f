//! What a request of any dialect becomes.

use plimsoll_text::{ReplyParser, Shape, Source};

use super::{Answer, Model, Options, Prompt, answer};
use crate::api::error::ApiError;
use crate::api::limits;

/// A request that is ready for the engine. It has no `Debug`, so that it cannot reach a log.
pub(in crate::api) struct Job {
    pub model: String,
    /// The field that held the prompt, for errors.
    pub input: &'static str,
    pub prompts: Vec<Prompt>,
    /// The reply continues the prompt's text, instead of starting a message.
    pub continues: bool,
    pub options: Options,
    /// Until one is compiled. The reply follows the first that can be.
    pub grammars: Vec<Source>,
    /// The field that held the grammar's schemas, for errors.
    pub schemas: &'static str,
    /// A fresh parser, to be cloned for each choice.
    pub parser: ReplyParser,
    /// What the tools in that parser take.
    pub(super) tool_bytes: usize,
    /// The parser may end a reply before the engine does.
    pub single_call: bool,
}

impl Job {
    /// A job that continues raw prompts.
    pub fn raw(
        name: String,
        (input, prompts): (&'static str, Vec<Prompt>),
        options: Options,
        answer: Option<&Answer>,
        model: &Model,
    ) -> Result<Job, ApiError> {
        Job::plain(name, input, prompts, options).shaped(Shape::default(), answer, model)
    }

    /// A job whose replies are free text, and which is yet to be checked.
    pub(super) fn plain(
        model: String,
        input: &'static str,
        prompts: Vec<Prompt>,
        options: Options,
    ) -> Job {
        Job {
            model,
            input,
            prompts,
            continues: true,
            options,
            grammars: Vec::new(),
            schemas: input,
            parser: ReplyParser::default(),
            tool_bytes: 0,
            single_call: false,
        }
    }

    /// Gives it a grammar if its answer has a form, and checks it.
    pub(super) fn shaped(
        mut self,
        shape: Shape,
        answer: Option<&Answer>,
        model: &Model,
    ) -> Result<Job, ApiError> {
        if let Some(Answer { param, .. }) = answer {
            self.grammars = vec![answer::source(shape, answer, param, model)?];
            self.schemas = param;
        }
        self.checked(model)
    }

    /// Each choice's prompt, its place in the list and the choice's number for that prompt.
    pub fn choices(&self) -> impl Iterator<Item = (&Prompt, usize, u32)> {
        let n = self.options.n();
        let of_prompt = move |(place, prompt)| (0..n).map(move |choice| (prompt, place, choice));
        self.prompts.iter().enumerate().flat_map(of_prompt)
    }

    /// The place of the prompt that the choice with this index answers.
    pub fn place(&self, index: usize) -> usize {
        index / self.options.n() as usize
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.ids.len()).sum()
    }

    /// What a prompt of this request can be aborted by.
    pub fn name(&self, place: usize, request_id: &str) -> String {
        let names = &self.options.names;
        let first = names.first().map_or(request_id, String::as_str);
        match self.prompts.len() {
            count if count == names.len() => names[place].clone(),
            1 => first.into(),
            _ => format!("{first}_{place}"),
        }
    }

    /// The checks that need the whole job.
    pub(super) fn checked(self, model: &Model) -> Result<Job, ApiError> {
        let least = self.options.decoding(0).min_tokens;
        if least > 0 && (self.single_call || !self.grammars.is_empty()) {
            let complaint = "cannot be kept where a grammar or a single call ends the reply";
            return Err(ApiError::invalid("min_tokens", complaint));
        }
        let most = |(prompt, place, _)| self.options.decoding(place).max_tokens(prompt, model.room);
        // A prompt that leaves no room is admission's to refuse.
        let fitting = self.choices().filter(|(prompt, ..)| prompt.ids.len() < model.room);
        if let Some(most) = fitting.map(most).find(|&most| most < least) {
            let complaint = format!("is {least}, but the reply may have at most {most} tokens");
            return Err(ApiError::invalid("min_tokens", complaint));
        }
        self.within_reply_limit(model.window)
    }

    /// A reply that is not streamed is held whole, so its size needs a bound.
    fn within_reply_limit(self, window: usize) -> Result<Job, ApiError> {
        let options = &self.options;
        if options.stream {
            return Ok(self);
        }
        let limit = limits::reply_entries(window);
        let over = |param, asked: usize, what| {
            let complaint = format!(
                "could need {asked} {what}, over the limit of {limit}: stream, or ask for fewer"
            );
            Err(ApiError::invalid(param, complaint))
        };
        let prompts: usize = self.choices().map(|(prompt, ..)| window.min(prompt.ids.len())).sum();
        if options.echo && prompts > limit {
            return over("echo", prompts, "tokens");
        }
        let positions = |(prompt, place, _): (&Prompt, _, _)| {
            let scored = if options.echo { prompt.ids.len() } else { 0 };
            window.min(scored + options.decoding(place).max_tokens(prompt, window) as usize)
        };
        let positions: usize = self.choices().map(positions).sum();
        let each = |top: Option<u8>| top.map_or(0, |top| usize::from(top) + 1);
        let (of_replies, of_prompts) =
            (positions * each(options.logprobs), prompts * each(options.prompt_logprobs));
        let param = if of_replies >= of_prompts { "logprobs" } else { "prompt_logprobs" };
        let entries = of_replies + of_prompts;
        if entries > limit { over(param, entries, "entries") } else { Ok(self) }
    }
}
