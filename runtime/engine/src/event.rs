//! What the engine tells a caller.

use std::time::Duration;

use crate::Rejection;
use crate::step::MAX_TOP;

/// Where the events of one admitted request go. It is called on the engine's thread and must never
/// block. It is dropped after the last [`Event::Ended`].
pub trait Sink: Send {
    /// Delivers an event of the sequence at `index` in the admitted list. `false` (the receiver has
    /// gone, or is too far behind) cancels every sequence of the request; each still sends its
    /// [`Event::Ended`].
    fn send(&mut self, index: usize, event: Event) -> bool;

    /// Says which limit a request is over, if it was admitted because it might start at the next
    /// step, and did not. Its sequences then end with [`Failure::Displaced`].
    fn rejected(&mut self, _: Rejection) {}
}

impl<F: FnMut(usize, Event) -> bool + Send> Sink for F {
    fn send(&mut self, index: usize, event: Event) -> bool {
        self(index, event)
    }
}

/// A sequence's events come in this order. `Ended` always comes, exactly once, and may come alone.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// It has left the queue. Once any sequence of a request has, none of them times out.
    Started,
    /// The score of the next prompt token, from the second on.
    Scored(Token),
    /// The next token of the reply. A stop token is sent too, just before the end.
    Token(Token),
    Ended(Ended),
}

/// A token and, if they were asked for, its log-probability and the likeliest alternatives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    /// Zero unless asked for.
    pub logprob: f32,
    pub(crate) top: [(u32, f32); MAX_TOP],
    pub(crate) top_len: u8,
}

impl Token {
    /// A token with the first [`MAX_TOP`] of these alternatives.
    pub fn new(id: u32, logprob: f32, alternatives: &[(u32, f32)]) -> Token {
        let (mut top, len) = ([(0, 0.0); MAX_TOP], alternatives.len().min(MAX_TOP));
        top[..len].copy_from_slice(&alternatives[..len]);
        Token { id, logprob, top, top_len: len as u8 }
    }

    /// The likeliest tokens and their log-probabilities, likeliest first.
    pub fn top(&self) -> &[(u32, f32)] {
        &self.top[..self.top_len as usize]
    }
}

/// How a sequence ended, and what it used.
#[derive(Clone, Debug, PartialEq)]
pub struct Ended {
    pub outcome: Result<Finish, Failure>,
    pub prompt_tokens: u32,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: u32,
    pub reply_tokens: u32,
    /// From arrival to start, from then to the first token, and from then to the end.
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

/// Why a sequence ended well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// It reached `max_tokens`.
    Length,
    /// Its last token is one of its stop tokens.
    StopToken,
    /// Its constraint is satisfied, and allows nothing more.
    Complete,
    /// The caller cancelled it, or its sink refused an event.
    Cancelled,
}

/// Why a sequence has no answer, or only part of one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the request waited in the queue for longer than the server allows")]
    QueueTimeout,
    /// The queue was full, and this tenant had more of it than a newcomer; or see
    /// [`Sink::rejected`].
    #[error("the server's queue is full")]
    Displaced,
    /// The text may quote the request: show it to the client, and never log it.
    #[error("the output constraint failed: {0}")]
    Constraint(String),
    #[error("no token could be chosen: the logits were not finite, or every token was excluded")]
    NoToken,
    #[error("a KV page failed its integrity check, so the request was stopped")]
    Stamp,
    #[error("only {written} of the {expected} KV rows before this token were written")]
    ShortKv { written: u32, expected: u32 },
    /// `interrupted`: a transfer began, so a fresh hand-off may succeed.
    #[error(
        "the prompt's KV was not handed off, and its {tokens} tokens are more than the {limit} that this worker may recompute"
    )]
    HandOff { tokens: u32, limit: u32, interrupted: bool },
    #[error("{0}")]
    Unavailable(crate::Health),
}
