//! Plimsoll's HTTP server, and the commands that load a model.
//!
//! The macros give a [`deployment::Deployment`]. A [`commands::Command`] runs it, and
//! [`deployment::Deployment::load`] starts an engine for embedding.

mod api;
pub mod commands;
pub mod deployment;
mod descriptors;
pub mod grammars;
mod http;
pub mod logging;
mod metrics;
mod model;
mod recorder;
mod room;
mod split;
mod state;
mod upkeep;

pub use model::{LoadOptions, Model, Role};

/// The types that a loaded [`Model`] takes and gives.
pub mod embed {
    pub use plimsoll_engine::{
        Admitted, Constraint, Ended, Engine, Event, Failure, Finish, Health, Rejection, Request,
        Sampling, Settings, Sink, Stats, Submitted, Tenant, TenantLimits, Token,
    };
    pub use plimsoll_text::{Chat, Detokenizer, Message, Role, Text, TextError};
}

const VERSION: &str = env!("CARGO_PKG_VERSION");
