//! Why a prompt's KV was not handed off.

/// None of these fails a request by itself: decode then computes the prompt, if it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the request came with no ticket")]
    NoTicket,
    #[error("the ticket is not one that a prefill worker made for this tenant and prompt")]
    InvalidTicket,
    #[error("the ticket has expired")]
    Expired,
    #[error("the ticket is from a worker with another fingerprint")]
    OtherBuild,
    #[error("the ticket names a port other than this worker's hand-off port")]
    OtherPort,
    #[error("the pages were claimed before, have expired, or are no longer wanted")]
    Gone,
    #[error("the prefill worker could not be reached, or the connection broke")]
    Unreachable,
    #[error("the peer made no progress in the time allowed")]
    Stalled,
    #[error("the transfer ended before every row had come")]
    Short,
    #[error("rows came that were not the next ones")]
    Misplaced,
    #[error("rows did not match their digest, or their page's stamp")]
    Corrupt,
}

impl Error {
    /// A label for metrics.
    pub fn name(self) -> &'static str {
        match self {
            Error::NoTicket => "no_ticket",
            Error::InvalidTicket => "invalid_ticket",
            Error::Expired => "expired",
            Error::OtherBuild => "other_build",
            Error::OtherPort => "other_port",
            Error::Gone => "gone",
            Error::Unreachable => "unreachable",
            Error::Stalled => "stalled",
            Error::Short => "short",
            Error::Misplaced => "misplaced",
            Error::Corrupt => "corrupt",
        }
    }
}

/// Why a worker's certificates or ticket keys cannot be used. No message quotes a secret.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("the ticket key on line {line} is shorter than {least} characters")]
    ShortKey { line: usize, least: usize },
    #[error("line {0} of the ticket keys is not a key, and only `#` starts a comment")]
    NotAKey(usize),
    #[error("the ticket keys file holds no key")]
    NoKey,
    #[error("the hand-off {0} is not in PEM form")]
    Pem(&'static str),
    #[error("the hand-off {what}: {why}")]
    Tls { what: &'static str, why: String },
}
