//! Why a request was not admitted.

use crate::Health;

/// A refusal. `index` is the offending sequence's place in the list.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the prompt has no tokens")]
    EmptyPrompt { index: usize },
    #[error(
        "the prompt's {prompt} tokens plus a reply of up to {max_tokens} make {}, but the context window is {context} tokens",
        prompt + max_tokens
    )]
    OverWindow { index: usize, prompt: u64, max_tokens: u64, context: u64 },
    #[error(
        "the prompt's {prompt} tokens plus a reply of up to {max_tokens} exceed this tenant's share of the KV pool, {share} tokens"
    )]
    OverShare { index: usize, prompt: u64, max_tokens: u64, share: u64 },
    #[error("{param} holds token {token}, but the vocabulary has only {vocab} tokens")]
    UnknownToken { index: usize, param: &'static str, token: u32, vocab: u32 },
    #[error("{param} must be {expected}")]
    Invalid { index: usize, param: &'static str, expected: &'static str },
    #[error("this tenant already has its limit of {limit} queued requests")]
    TenantQueueFull { limit: u32 },
    #[error("the server's queue is full ({limit} requests)")]
    QueueFull { limit: u32 },
    #[error("{0}")]
    Unavailable(Health),
}

impl Rejection {
    /// The request field at fault, if the request itself is wrong and a retry cannot help.
    pub fn param(&self) -> Option<&'static str> {
        match self {
            Self::EmptyPrompt { .. } | Self::OverWindow { .. } | Self::OverShare { .. } => {
                Some("prompt")
            }
            Self::UnknownToken { param, .. } | Self::Invalid { param, .. } => Some(param),
            Self::TenantQueueFull { .. } | Self::QueueFull { .. } | Self::Unavailable(_) => None,
        }
    }
}
