//! From a body's fields to a [`Job`]. Every field is honoured or refused.

mod conversation;
mod fields;
mod held;
mod messages;
mod options;
mod routes;
mod tools;

use std::ops::Range;
use std::sync::Arc;

use plimsoll_text::{ReplyParser, Shape, Source, Text, Thinking};

use super::error::ApiError;
use super::limits;
use crate::state::State;

pub(super) use conversation::Conversation;
pub(super) use fields::Fields;
pub(super) use options::Options;
pub(super) use routes::{chat, completion, workers_ai};

/// What reading a request needs to know about the server.
pub(super) struct Model<'a> {
    pub text: &'a Text,
    pub names: &'a [String],
    pub window: usize,
    pub vocab: u32,
}

impl Model<'_> {
    pub fn of(state: &State) -> Model<'_> {
        Model {
            text: &state.text,
            names: &state.model_names,
            window: state.capacity.context().0 as usize,
            vocab: state.engine.info().vocab,
        }
    }

    /// The name that the reply carries. A request that gives none means the first.
    pub fn named(&self, name: Option<String>) -> Result<String, ApiError> {
        match name {
            Some(name) if self.names.contains(&name) => Ok(name),
            Some(name) => Err(ApiError::no_such_model(&name, self.names)),
            None => Ok(self.names[0].clone()),
        }
    }
}

/// The shape of a reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Completion,
    Chat,
    WorkersAi {
        /// The model is one of those that Workers AI answers for in OpenAI's chat schema.
        chat_schema: bool,
        /// The answer is JSON, and is returned as a value instead of as text.
        structured: bool,
    },
}

/// An encoded prompt.
#[derive(Clone)]
pub(super) struct Prompt {
    pub ids: Arc<[u32]>,
    /// The tokens that the client wrote, without those that the tokenizer put around them.
    pub own: Range<usize>,
}

impl Prompt {
    pub fn of_ids(ids: Vec<u32>) -> Prompt {
        Prompt { own: 0..ids.len(), ids: ids.into() }
    }

    pub fn of_text(text: &str, surround: bool, model: &Model) -> Result<Prompt, ApiError> {
        let refused = |error| ApiError::of_text(error, "prompt");
        if !surround {
            return model.text.encode_bare(text, model.window).map(Prompt::of_ids).map_err(refused);
        }
        let ids = model.text.encode_prompt(text, model.window).map_err(refused)?;
        let (before, after) = model.text.tokenizer.surrounding_counts();
        Ok(Prompt { own: before..ids.len() - after, ids: ids.into() })
    }
}

/// A request that is ready for the engine. It has no `Debug`, so that it cannot reach a log.
pub(super) struct Job {
    pub dialect: Dialect,
    pub model: String,
    /// The field that held the prompt, for errors.
    pub input: &'static str,
    pub prompts: Vec<Prompt>,
    /// The reply continues the prompt's text, instead of starting a message.
    pub continues: bool,
    pub options: Options,
    /// Until it is compiled.
    pub grammar: Option<Source>,
    /// The field that held the grammar's schemas, for errors.
    pub schemas: &'static str,
    /// A fresh parser, to be cloned for each choice.
    pub parser: ReplyParser,
    /// What the tools in that parser take.
    tool_bytes: usize,
    /// The parser may end a reply before the engine does.
    pub single_call: bool,
}

impl Job {
    /// A job whose replies are free text.
    fn plain(dialect: Dialect, model: String, prompts: Vec<Prompt>, options: Options) -> Job {
        Job {
            dialect,
            model,
            input: "prompt",
            prompts,
            continues: true,
            options,
            grammar: None,
            schemas: "response_format",
            parser: ReplyParser::new(Thinking::No),
            tool_bytes: 0,
            single_call: false,
        }
    }

    fn constrain(&mut self, shape: &Shape, model: &Model) -> Result<(), ApiError> {
        let source = model.text.source(shape);
        self.grammar = Some(source.map_err(|error| ApiError::of_text(error, self.schemas))?);
        Ok(())
    }

    /// Each choice's prompt, its place in the list and the choice's number for that prompt.
    pub fn choices(&self) -> impl Iterator<Item = (&Prompt, usize, u32)> {
        let n = self.options.n;
        let of_prompt = move |(place, prompt)| (0..n).map(move |choice| (prompt, place, choice));
        self.prompts.iter().enumerate().flat_map(of_prompt)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.ids.len()).sum()
    }

    /// The checks that need the whole job.
    fn checked(self, window: usize) -> Result<Job, ApiError> {
        let options = &self.options;
        let may_end_early = !options.stops.is_empty()
            || !options.stop_tokens.is_empty()
            || self.grammar.is_some()
            || self.single_call;
        let least = |prompt| if may_end_early { 0 } else { options.max_tokens(prompt, window) };
        if self.prompts.iter().any(|prompt| least(prompt) < options.min_tokens) {
            let complaint = "is supported only where nothing can end the reply sooner: \
                             with `ignore_eos`, no stop, no grammar and enough `max_tokens`";
            return Err(ApiError::invalid("min_tokens", complaint));
        }
        self.within_reply_limit(window)
    }

    /// A reply that is not streamed is held whole, so its size needs a bound.
    fn within_reply_limit(self, window: usize) -> Result<Job, ApiError> {
        if self.options.stream {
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
        if self.options.echo && prompts > limit {
            return over("echo", prompts, "tokens");
        }
        let Some(top) = self.options.logprobs else { return Ok(self) };
        let positions = |prompt: &Prompt| {
            let scored = if self.options.echo { prompt.ids.len() } else { 0 };
            window.min(scored + self.options.max_tokens(prompt, window) as usize)
        };
        let positions: usize = self.choices().map(|(prompt, ..)| positions(prompt)).sum();
        let entries = positions * (usize::from(top) + 1);
        if entries > limit { over("logprobs", entries, "entries") } else { Ok(self) }
    }
}
