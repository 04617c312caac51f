//! Separates a leading `<think>…</think>` from the answer.

use super::seeker::Seeker;
use super::{END_THINK, THINK, Thinking};

#[derive(Clone)]
pub(super) enum ReasoningParser {
    /// Nothing but white space, and perhaps part of the opening marker, so far.
    Undecided(Seeker),
    BeforeReasoning,
    Reasoning(Seeker),
    BeforeAnswer,
    Answer,
}

impl ReasoningParser {
    pub fn new(thinking: Thinking) -> ReasoningParser {
        match thinking {
            Thinking::No => Self::Answer,
            Thinking::Maybe => Self::Undecided(Seeker::new(THINK)),
            Thinking::Yes => Self::BeforeReasoning,
        }
    }

    pub fn push(&mut self, next: char, reasoning: &mut String, answer: &mut String) {
        match self {
            Self::Answer => answer.push(next),
            Self::BeforeReasoning | Self::BeforeAnswer if next.is_whitespace() => {}
            Self::BeforeAnswer => {
                *self = Self::Answer;
                answer.push(next);
            }
            Self::BeforeReasoning => {
                *self = Self::Reasoning(Seeker::new(END_THINK));
                self.push(next, reasoning, answer);
            }
            Self::Reasoning(end) => {
                if end.push(next, reasoning).is_some() {
                    *self = Self::BeforeAnswer;
                }
            }
            Self::Undecided(start) => {
                let before = answer.len();
                if start.push(next, answer).is_some() {
                    *self = Self::BeforeReasoning;
                } else if answer.len() > before {
                    start.flush(answer);
                    *self = Self::Answer;
                }
            }
        }
    }

    pub fn finish(&mut self, reasoning: &mut String, answer: &mut String) {
        match self {
            Self::Undecided(start) => start.flush(answer),
            Self::Reasoning(end) => end.flush(reasoning),
            Self::BeforeReasoning | Self::BeforeAnswer | Self::Answer => {}
        }
    }
}
