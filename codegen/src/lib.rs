//! The Plimsoll compiler: a plan in, an op graph, Rust and CUDA out.

#![warn(clippy::wildcard_enum_match_arm)]

mod cpu;
pub mod cuda;
mod expand;
pub mod graph;
pub mod rust;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub use expand::{Form, expand};
use plimsoll_dsl::load::Load;
use plimsoll_dsl::model::Model;
use plimsoll_dsl::plan::{Footprint, Plan, Processor, Target};
use plimsoll_dsl::{Diagnostics, MAX_FILE_BYTES};
use plimsoll_ir::Graph;
use proc_macro2::TokenStream;
use quote::{ToTokens, quote};

/// What `target`'s backend allocates for `model` on each device: the checker's `Measure`.
pub fn measure(model: &Model, target: &Target) -> Vec<Footprint> {
    footprints(&graph::fused(model, target), target)
}

/// The same, for any graph.
pub fn footprints(graph: &Graph, target: &Target) -> Vec<Footprint> {
    match target.processor {
        Processor::Cpu => vec![cpu::footprint(graph, target)],
        Processor::Cuda { .. } => cuda::footprints(graph, target),
    }
}

/// Sequences of a typical length, with what each of their tokens costs.
pub fn typical_load(plan: &Plan) -> Load {
    Load::typical(plan, graph::fused(&plan.model, &plan.workers[0].target).work())
}

/// Reads a spec, or as much of it as shows that it is too long.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Checks the spec at `path`, and gives a plan for each of its deployments.
pub fn load(path: &Path) -> Result<Vec<Plan>, Diagnostics> {
    plimsoll_dsl::check(path, &mut read, measure)
}

/// `value` as an expression of type `Option`.
fn option(value: Option<impl ToTokens>) -> TokenStream {
    value.map_or(quote!(None), |value| quote!(Some(#value)))
}
