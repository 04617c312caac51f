//! The Plimsoll compiler: a plan in, an op graph, Rust and CUDA out.

pub mod graph;
