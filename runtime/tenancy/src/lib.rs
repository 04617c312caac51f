//! Plimsoll's tenant keys, rates, certificates, audit log, sandbox and worker processes. Nothing here
//! knows HTTP.

pub mod audit;
pub mod keys;
pub mod lines;
pub mod process;
pub mod rate;
pub mod sandbox;
pub mod tls;
mod watched;
pub mod worker;

pub use watched::{FileError, Reload, Watched, read_file};
