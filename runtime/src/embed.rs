//! What an embedded engine takes and gives. [`Deployment::load`](crate::Deployment::load) starts one:
//!
//! ```text
//! let model = plimsoll::engine!("deployment.plim").load(&Default::default())?;
//! let prompt = model.text.encode_chat(&Chat::user("Hello"), 8_192)?.into();
//! let stop_tokens = model.text.defaults.eos.clone();
//! let request = Request { prompt, max_tokens: 64, stop_tokens, ..Request::default() };
//! for event in model.engine.run(&Tenant::named("me"), request)? {
//!     if let Event::Token(token) = event { /* token.id */ }
//! }
//! ```
//!
//! The types of the backends, of the hand-off and of tool-call formats have no names here, so that
//! they can gain fields and variants.

pub use plimsoll_engine::{
    Admitted, Constraint, Ended, Engine, Event, Failure, Finish, Health, Rejection, Request,
    Sampling, Settings, Sink, Stats, Submitted, Tenant, TenantLimits, Token,
};
pub use plimsoll_text::{
    Calls, Chat, Defaults, Detokenizer, Grammar, LoadError, Message, Options as TextOptions,
    PastCall, Role, Shape, Text, TextError, Thinking, Tokenizer, Tool,
};
