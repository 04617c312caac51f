//! What can go wrong with a checkpoint's text files, and with a request's text.

/// A checkpoint's tokenizer, template or generation settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{what}: {reason}")]
pub struct LoadError {
    what: String,
    reason: String,
}

impl LoadError {
    pub(crate) fn new(what: impl ToString, reason: impl ToString) -> LoadError {
        LoadError { what: what.to_string(), reason: reason.to_string() }
    }
}

/// A request's text cannot be used. The message may quote the request: show it to the client, and
/// never log it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TextError {
    #[error("this model's tokenizer has no token for the character U+{:04X}", u32::from(*.0))]
    NoToken(char),
    #[error("the prompt has more than {counted} tokens, but the context window is {window} tokens")]
    FarTooLong { counted: usize, window: usize },
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error(
        "this model has no chat template; start the server with --chat-template and a Jinja file, \
         or send a raw prompt"
    )]
    NoTemplate,
    #[error("the chat template refused these messages: {0}")]
    Template(String),
    #[error("the template variable `{0}` is set by the server")]
    ReservedVariable(&'static str),
    #[error("the schema cannot be enforced: {0}")]
    Grammar(String),
}
