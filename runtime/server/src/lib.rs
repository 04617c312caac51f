//! Plimsoll's HTTP server, and the commands that load a model.
//!
//! The macros give a [`deployment::Deployment`]. A [`commands::Command`] runs it, and
//! [`deployment::Deployment::load`] starts an engine for embedding.

mod accounts;
mod admin;
mod api;
pub mod commands;
pub mod deployment;
mod descriptors;
pub mod grammars;
mod http;
mod journal;
pub mod logging;
mod metrics;
mod model;
mod recorder;
mod room;
mod split;
mod state;
mod upkeep;

pub use model::{LoadOptions, Model, Role};

const VERSION: &str = env!("CARGO_PKG_VERSION");
