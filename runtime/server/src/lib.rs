//! Plimsoll's HTTP server and the generated binary's command line.
//!
//! The macros give a [`deployment::Deployment`]. [`main`] makes a program of it, and
//! [`deployment::Deployment::load`] an engine for embedding.

mod api;
mod commands;
pub mod deployment;
mod descriptors;
mod grammars;
mod http;
mod logging;
mod metrics;
mod model;
mod recorder;
mod room;
mod split;
mod state;
mod upkeep;

pub use commands::main;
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
