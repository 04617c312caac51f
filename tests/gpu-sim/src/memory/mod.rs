//! Device memory, with the shadow state that its checks need.

pub mod global;
mod mapping;
pub mod shared;
pub mod span;
