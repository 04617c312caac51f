//! One choice's tokens, turned into text, reasoning and calls.
//!
//! A stream takes the [`Part`] after each token and a whole reply takes it once, so the two cannot
//! differ.

use plimsoll_engine::Token;
use plimsoll_text::{Delta, Detokenizer, ReplyParser, StopScanner, Tokenizer};

use crate::api::request::{Job, Prompt};

/// Why a choice ended.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::api) enum Reason {
    Stop,
    Length,
    ToolCalls,
}

/// A token and its log-probabilities.
pub(in crate::api) struct Score {
    pub id: u32,
    /// `None` for a prompt's first token.
    pub logprob: Option<f32>,
    pub top: Box<[(u32, f32)]>,
    /// The characters of the choice's text before this token.
    pub offset: usize,
}

/// Some or all of a choice.
#[derive(Default)]
pub(in crate::api) struct Part {
    /// A prompt whose text comes before the delta's. It is decoded only as it is written.
    pub echo: Option<Prompt>,
    pub delta: Delta,
    /// Empty unless they were asked for.
    pub scores: Vec<Score>,
    pub token_ids: Vec<u32>,
    pub reason: Option<Reason>,
}

impl Part {
    pub fn is_empty(&self) -> bool {
        let has_tokens = !self.scores.is_empty() || !self.token_ids.is_empty();
        self.echo.is_none() && self.delta.is_empty() && !has_tokens
    }
}

/// The prompt's tokens that have yet to be repeated with their scores.
struct Echo {
    prompt: Prompt,
    next: usize,
    detokenizer: Detokenizer,
}

pub(super) struct Choice {
    part: Part,
    /// Set once it has ended.
    pub reason: Option<Reason>,
    echo: Option<Echo>,
    detokenizer: Detokenizer,
    stops: StopScanner,
    stop_tokens: Vec<u32>,
    parser: ReplyParser,
    wants_scores: bool,
    wants_ids: bool,
    has_called: bool,
    characters: usize,
    /// For the tokens and text so far, here and in the engine, and for the alternatives in `part`.
    reply_bytes: usize,
    alternative_bytes: usize,
    /// Text between the detokenizer and the stops, and between those and the parser.
    decoded: String,
    passed: String,
}

/// With what the allocator adds.
fn alternative_bytes(count: usize) -> usize {
    (count * size_of::<(u32, f32)>()).next_multiple_of(32)
}

impl Choice {
    pub fn new(job: &Job, prompt: &Prompt, tokenizer: &Tokenizer) -> Choice {
        let options = &job.options;
        let opening = Detokenizer::reply(tokenizer);
        let detokenizer = if job.continues { Detokenizer::continuation() } else { opening.clone() };
        let echo = || Echo { prompt: prompt.clone(), next: 0, detokenizer: opening.with_special() };
        Choice {
            part: Part::default(),
            reason: None,
            echo: options.echo.then(echo),
            detokenizer: if options.special_tokens {
                detokenizer.with_special()
            } else {
                detokenizer
            },
            stops: options.stops.scanner(),
            stop_tokens: options.stop_tokens.clone(),
            parser: job.parser.clone(),
            wants_scores: options.logprobs.is_some(),
            wants_ids: options.token_ids,
            has_called: false,
            characters: 0,
            reply_bytes: 0,
            alternative_bytes: 0,
            decoded: String::new(),
            passed: String::new(),
        }
    }

    /// What a job's choices are sure to hold at its end: the scores of prompts that are not streamed.
    pub fn least_bytes(job: &Job, window: usize) -> usize {
        let options = &job.options;
        let Some(top) = options.logprobs.filter(|_| options.echo && !options.stream) else {
            return 0;
        };
        let scores: usize = job.choices().map(|(prompt, ..)| prompt.ids.len().min(window)).sum();
        scores * (size_of::<Score>() + alternative_bytes(top.into()))
    }

    /// What it holds that has grown with the reply.
    pub fn held_bytes(&self) -> usize {
        let Part { scores, token_ids, .. } = &self.part;
        let lists =
            scores.capacity() * size_of::<Score>() + token_ids.capacity() * size_of::<u32>();
        self.reply_bytes + self.alternative_bytes + lists
    }

    /// What it has gained since it was last taken.
    pub fn take(&mut self) -> Part {
        self.alternative_bytes = 0;
        if self.reason.is_some() {
            self.reply_bytes = 0;
        }
        std::mem::take(&mut self.part)
    }

    /// Repeats as much of the prompt as waits for no score.
    pub fn begin(&mut self, tokenizer: &Tokenizer) {
        if let Some(echo) = self.echo.take_if(|_| !self.wants_scores) {
            self.part.echo = Some(echo.prompt);
        } else if self.echo.as_ref().is_some_and(|echo| echo.next == 0) {
            self.repeat(None, tokenizer);
        }
    }

    /// Takes the score of the prompt's next token.
    pub fn scored(&mut self, token: &Token, tokenizer: &Tokenizer) {
        self.begin(tokenizer);
        self.repeat(Some(token), tokenizer);
    }

    fn repeat(&mut self, score: Option<&Token>, tokenizer: &Tokenizer) {
        let Some(mut echo) = self.echo.take() else { return };
        let id = echo.prompt.ids[echo.next];
        self.note(id, score);
        let text = &mut self.part.delta.content;
        let start = text.len();
        if echo.prompt.own.contains(&echo.next) {
            echo.detokenizer.push(tokenizer, id, text);
        }
        echo.next += 1;
        if echo.next == echo.prompt.ids.len() {
            echo.detokenizer.finish(text);
        } else {
            self.echo = Some(echo);
        }
        self.characters += text[start..].chars().count();
        self.reply_bytes += 2 * (text.len() - start);
    }

    fn note(&mut self, id: u32, score: Option<&Token>) {
        if self.wants_scores {
            let top: Box<[_]> = score.map(|token| token.top().into()).unwrap_or_default();
            let logprob = score.map(|token| token.logprob);
            self.alternative_bytes += alternative_bytes(top.len());
            self.part.scores.push(Score { id, logprob, top, offset: self.characters });
        }
    }

    /// Takes the reply's next token, which may end it.
    pub fn generated(&mut self, token: &Token, tokenizer: &Tokenizer) {
        self.begin(tokenizer);
        self.note(token.id, Some(token));
        // Lists double as they grow.
        self.reply_bytes += 2 * (size_of::<u32>() + tokenizer.bytes(token.id).len());
        if self.wants_ids {
            self.part.token_ids.push(token.id);
        }
        if !self.stop_tokens.contains(&token.id) {
            self.detokenizer.push(tokenizer, token.id, &mut self.decoded);
        }
        if self.pass_on() {
            self.close(Reason::Stop);
        }
    }

    /// The engine has no more tokens.
    pub fn end(&mut self, reason: Reason, tokenizer: &Tokenizer) {
        self.begin(tokenizer);
        self.detokenizer.finish(&mut self.decoded);
        let stopped = self.pass_on();
        self.close(if stopped { Reason::Stop } else { reason });
    }

    /// True if the text has ended the reply.
    fn pass_on(&mut self) -> bool {
        self.characters += self.decoded.chars().count();
        let stopped = self.stops.push(&self.decoded, &mut self.passed);
        self.decoded.clear();
        self.parse();
        stopped || self.parser.is_over()
    }

    fn parse(&mut self) {
        self.parser.push(&self.passed, &mut self.part.delta);
        self.passed.clear();
        self.has_called |= !self.part.delta.calls.is_empty();
    }

    fn close(&mut self, reason: Reason) {
        self.stops.finish(&mut self.passed);
        self.parse();
        self.parser.finish(&mut self.part.delta);
        let called = self.has_called || !self.part.delta.calls.is_empty();
        self.reason =
            Some(if called && reason == Reason::Stop { Reason::ToolCalls } else { reason });
        self.part.reason = self.reason;
    }
}
