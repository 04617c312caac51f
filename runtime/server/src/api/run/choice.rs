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
    pub top: Vec<(u32, f32)>,
    /// The characters of the choice's text before this token.
    pub offset: usize,
}

/// Some or all of a choice.
#[derive(Default)]
pub(in crate::api) struct Part {
    pub delta: Delta,
    /// Empty unless they were asked for.
    pub scores: Vec<Score>,
    pub token_ids: Vec<u32>,
    pub reason: Option<Reason>,
}

impl Part {
    pub fn is_empty(&self) -> bool {
        self.delta.is_empty() && self.scores.is_empty() && self.token_ids.is_empty()
    }
}

/// The prompt's tokens that have yet to be repeated.
struct Echo {
    prompt: Prompt,
    next: usize,
    detokenizer: Detokenizer,
}

pub(super) struct Choice {
    pub part: Part,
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
    /// Text between the detokenizer and the stops, and between those and the parser.
    decoded: String,
    passed: String,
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
            decoded: String::new(),
            passed: String::new(),
        }
    }

    /// Repeats as much of the prompt as waits for no score.
    pub fn begin(&mut self, tokenizer: &Tokenizer) {
        while self.echo.as_ref().is_some_and(|echo| echo.next == 0 || !self.wants_scores) {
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
    }

    fn note(&mut self, id: u32, score: Option<&Token>) {
        if self.wants_scores {
            let top = score.map(|token| token.top().to_vec()).unwrap_or_default();
            let logprob = score.map(|token| token.logprob);
            self.part.scores.push(Score { id, logprob, top, offset: self.characters });
        }
    }

    /// Takes the reply's next token, which may end it.
    pub fn generated(&mut self, token: &Token, tokenizer: &Tokenizer) {
        self.begin(tokenizer);
        self.note(token.id, Some(token));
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
