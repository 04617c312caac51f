//! A sequence's biases and penalties, as the adjustments that a step carries.

use crate::Sampling;
use crate::step::Adjustment;

#[derive(Clone, Copy)]
struct Seen {
    token: u32,
    bias: f32,
    in_prompt: bool,
    in_reply: u32,
}

/// The tokens whose logits change, in ascending order.
pub(crate) struct Penalties {
    seen: Vec<Seen>,
    /// Whether each new token changes the next adjustments.
    follows_reply: bool,
}

impl Penalties {
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Penalties {
        let repetition = sampling.repetition_penalty != 1.0;
        let entry = |token, bias, in_prompt| Seen { token, bias, in_prompt, in_reply: 0 };
        let mut seen: Vec<_> = sampling.logit_bias.iter().map(|b| entry(b.0, b.1, false)).collect();
        if repetition {
            seen.extend(prompt.iter().map(|&token| entry(token, 0.0, true)));
        }
        seen.sort_unstable_by_key(|seen| (seen.token, seen.in_prompt));
        seen.dedup_by(|next, kept| {
            let same = next.token == kept.token;
            kept.in_prompt |= same && next.in_prompt;
            same
        });
        seen.shrink_to_fit();
        let counts = sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0;
        Penalties { seen, follows_reply: repetition || counts }
    }

    pub fn follows_reply(&self) -> bool {
        self.follows_reply
    }

    pub fn len(&self) -> usize {
        self.seen.len()
    }

    /// Makes room for this many more distinct tokens.
    pub fn reserve(&mut self, tokens: usize) {
        if self.follows_reply {
            self.seen.reserve_exact(tokens);
        }
    }

    pub fn record(&mut self, token: u32) {
        if self.follows_reply {
            match self.seen.binary_search_by_key(&token, |seen| seen.token) {
                Ok(at) => self.seen[at].in_reply += 1,
                Err(at) => {
                    self.seen.insert(at, Seen { token, bias: 0.0, in_prompt: false, in_reply: 1 })
                }
            }
        }
    }

    pub fn adjustments(&self, sampling: &Sampling) -> impl Iterator<Item = Adjustment> {
        self.seen.iter().map(|seen| {
            let replied = seen.in_reply > 0;
            let presence = if replied { sampling.presence_penalty } else { 0.0 };
            let repeated = replied || seen.in_prompt;
            Adjustment {
                token: seen.token,
                repetition: if repeated { sampling.repetition_penalty } else { 1.0 },
                add: seen.bias - presence - sampling.frequency_penalty * seen.in_reply as f32,
            }
        })
    }
}
