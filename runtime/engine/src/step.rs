//! One forward pass, as flat lists that are reused from step to step.

use std::ops::Range;

/// The most alternatives that a sample reports.
pub const MAX_TOP: usize = 20;

/// A page, and the generation that its holder believes it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct PageRef {
    pub id: u32,
    pub generation: u32,
}

/// The bounds of a step, for which a backend has planned its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepLimits {
    /// The most rows.
    pub rows: usize,
    /// The most spans, samples and masks. Each span lists at most one window of pages.
    pub sequences: usize,
    /// The number of slots: at least `sequences`.
    pub slots: usize,
    /// The most adjustments over all samples: at least the vocabulary, so that one always fits.
    pub adjustments: usize,
}

/// The rows of several sequences, and the tokens to choose or score after them.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// Each row's input token, below the vocabulary. Spans cover it in order.
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    pub pages: Vec<PageRef>,
    /// In ascending order of row, at most one a row.
    pub samples: Vec<Sample>,
    pub adjustments: Vec<Adjustment>,
    /// Masks of `vocab.div_ceil(32)` words each. Bit `t % 32` of word `t / 32` allows token `t`.
    pub masks: Vec<u32>,
}

impl Step {
    /// Empties every list, and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.spans.clear();
        self.pages.clear();
        self.samples.clear();
        self.adjustments.clear();
        self.masks.clear();
    }
}

/// One sequence's consecutive rows in a step. No two spans write one page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Its part of [`Step::tokens`]; never empty.
    pub rows: Range<u32>,
    /// The first row's position, which is the number of rows already written.
    pub position: u32,
    /// Its part of [`Step::pages`]: the pages from position zero to its last row, in order.
    pub pages: Range<u32>,
    /// Where the backend remembers the token that it last chose for this sequence.
    pub slot: u32,
    /// The span is one row, whose token is the slot's: it was chosen by a step that the host has
    /// not seen complete. Only for backends with more than one step in flight.
    pub carried: bool,
}

/// A row whose logits are needed.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub row: u32,
    /// The index of the row's span.
    pub span: u32,
    pub pick: Pick,
    /// Its part of [`Step::adjustments`], in ascending order of token, each token at most once.
    pub adjustments: Range<u32>,
    /// The index of its mask.
    pub mask: Option<u32>,
    /// Report the token's log-probability and this many alternatives, at most [`MAX_TOP`]. They
    /// come from the model's own logits: before adjustments, the mask and the temperature.
    pub logprobs: Option<u8>,
}

/// How a sample's token is found. Wherever logits are equal, the lower token comes first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pick {
    /// Score this token. The slot is left alone.
    Given(u32),
    /// The largest logit, after adjustments and the mask.
    Greedy,
    Draw(Draw),
}

/// A random choice, after adjustments and the mask. Weights are integers, so that their sums do
/// not depend on order:
///
/// 1. A token's weight is `floor(exp((logit - largest) / temperature) * 2^31)`.
/// 2. Keep the `top_k` largest logits.
/// 3. Of those, keep the fewest largest whose weights reach `top_p` of their sum; at least one.
/// 4. Of those, keep weights of at least `min_p * 2^31`.
/// 5. With `target = (sum of kept weights * uniform) >> 32`, take the first kept token, in order
///    of id, at which the running sum exceeds `target`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// Positive, normal and finite.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub uniform: u32,
}

/// A change to one logit: divide by `repetition` if it is positive, else multiply; then add `add`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    pub repetition: f32,
    pub add: f32,
}

/// A step's results.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepOutput {
    /// One for each sample. Those of a span with a bad stamp mean nothing.
    pub samples: Vec<Sampled>,
    /// For each span, whether a stamp did not match.
    pub bad_stamps: Vec<bool>,
}

/// One sample's result.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampled {
    /// `None` if a logit was NaN or +∞, or the mask allowed no token. The slot then holds token 0.
    pub token: Option<u32>,
    /// Zero unless asked for.
    pub logprob: f32,
    /// The likeliest tokens first. Entries past the number asked for, or past the vocabulary, are
    /// zero.
    pub top: [(u32, f32); MAX_TOP],
}
