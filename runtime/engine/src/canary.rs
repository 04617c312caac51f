//! A built-in request whose answer must never change.

use std::time::Duration;

use plimsoll_capacity::{CANARY_TOKENS, Tokens};

use crate::step::MAX_TOP;
use crate::{Ended, Event, Request};

/// One prefill of a default page, then one decode step that writes the next page and reads both.
const PROMPT: u64 = 16;
const REPLY: u64 = 2;
const _: () = assert!(PROMPT + REPLY <= CANARY_TOKENS.0);

/// The first run gives the answer; the second repeats it on the pages that the first freed.
const START_UP_RUNS: u64 = 2;

pub(crate) struct Canary {
    prompt: Vec<u32>,
    reply: u32,
    interval: Option<Duration>,
    /// The bits of every token and log-probability: of the first run, and of the one under way.
    expected: Option<Vec<u32>>,
    answer: Vec<u32>,
    due: Option<Duration>,
    running: bool,
    pub runs: u64,
    pub mismatch: Option<String>,
}

impl Canary {
    pub fn new(context: Tokens, vocab: u32, interval: Option<Duration>) -> Canary {
        let length = context.0.saturating_sub(REPLY).clamp(1, PROMPT);
        Canary {
            prompt: (1..=length).map(|index| (index * 7_919 % vocab as u64) as u32).collect(),
            reply: REPLY.min(context.0) as u32,
            interval,
            expected: None,
            answer: Vec::new(),
            due: Some(Duration::ZERO),
            running: false,
            runs: 0,
            mismatch: None,
        }
    }

    pub fn has_started_up(&self) -> bool {
        self.runs >= START_UP_RUNS
    }

    /// Asks for a run that starts after now.
    pub fn trigger(&mut self) {
        self.due = Some(Duration::ZERO);
    }

    pub fn due(&self) -> Option<Duration> {
        self.due.filter(|_| !self.running)
    }

    /// The request to run, if it is time.
    pub fn begin(&mut self, now: Duration) -> Option<Request> {
        self.due().filter(|due| *due <= now)?;
        self.running = true;
        self.due = match self.runs + 1 < START_UP_RUNS {
            true => Some(now),
            false => self.interval.map(|interval| now.saturating_add(interval)),
        };
        Some(Request {
            prompt: self.prompt.as_slice().into(),
            max_tokens: self.reply,
            logprobs: Some(MAX_TOP as u8),
            ..Request::default()
        })
    }

    pub fn record(&mut self, event: Event) {
        match event {
            Event::Token(token) => {
                let all =
                    [(token.id, token.logprob)].into_iter().chain(token.top().iter().copied());
                self.answer.extend(all.flat_map(|(id, logprob)| [id, logprob.to_bits()]));
            }
            Event::Ended(Ended { outcome, .. }) => {
                self.running = false;
                self.runs += 1;
                if let Err(failure) = outcome {
                    self.mismatch = Some(format!("the canary request failed: {failure}"));
                } else if *self.expected.get_or_insert_with(|| self.answer.clone()) != self.answer {
                    self.mismatch = Some("the canary's answer differs from its first".into());
                }
                self.answer.clear();
            }
            Event::Started | Event::Scored(_) => {}
        }
    }
}
