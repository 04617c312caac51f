//! The CPU emitter: a graph in; Rust that instantiates the backend's ops at its dimensions out.

mod footprint;
mod ops;

pub use footprint::footprint;
use ops::{Emitter, number};
use plimsoll_capacity::cpu::Format;
use plimsoll_dsl::plan::{Precision, Target};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};

use crate::graph::{Epilogue, Graph, Layout, Linear, Matrix, Op, Rotation, Storage};

/// A block expression that loads the backend. `CAPACITY`, `weights` and `threads` are in scope.
pub fn loader(graph: &Graph, target: &Target) -> TokenStream {
    let layout = Layout::new(graph, target.chunk.0);
    let tables = angle_tables(graph);
    let emitter = Emitter { graph, layout: &layout, tables: &tables };

    let precision = match graph.precision {
        Precision::Bf16 => quote!(Bf16),
        Precision::F32 => quote!(F32),
    };
    let Matrix { name: embedding, rows: vocab, columns: hidden, .. } = &graph.embedding;
    let [vocab, hidden, rows, batch, activations] =
        [*vocab, *hidden, target.chunk.0, target.batch.into(), layout.bytes].map(number);
    let cached = number(graph.token_bytes());
    let (format, residual) = (ops::format(&graph.embedding), emitter.at(graph.residual));
    let angles = tables.iter().map(|Rotation { frequencies, amplitude, .. }| {
        quote!(Angles::load(loader, &[#(#frequencies),*], #amplitude)?)
    });
    let block_name = |index: usize| format_ident!("block_{index}");
    let blocks = graph.blocks.iter().enumerate().map(|(index, block)| {
        let (name, ops) = (block_name(index), block.ops.iter().map(|op| emitter.op(op)));
        quote! {
            fn #name(loader: &mut Loader, angles: &[Angles]) -> Result<(), Error> {
                loader.begin_layer();
                #(#ops?;)*
                Ok(())
            }
        }
    });
    let layers = graph.runs(0..graph.layers.len()).into_iter().map(|(block, layers)| {
        let (name, start, end) =
            (block_name(block), number(layers.start as u64), number(layers.end as u64));
        quote!(for _layer in #start..#end { #name(loader, &angles)?; })
    });
    let final_norm = ops::norm(&graph.final_norm);
    let own_head = crate::option((graph.head != graph.embedding).then_some(&graph.head.name));
    quote! {{
        use ::plimsoll::__private::cpu::ops::*;
        use ::plimsoll::__private::cpu::*;

        #(#blocks)*

        let shape = Shape {
            precision: Precision::#precision,
            vocab: #vocab,
            rows: #rows,
            batch: #batch,
            activations: #activations,
            cached: #cached,
        };
        Loader::build(CAPACITY, shape, weights, threads, |loader| {
            let embed = Embed::load(loader, #embedding, #format, #hidden, #residual)?;
            let angles = [#(#angles),*];
            #(#layers)*
            Head::load(loader, embed, #final_norm, #own_head)
        })
    }}
}

fn format_of(matrix: &Matrix) -> Format {
    match matrix.storage {
        Storage::Precision => Format::Plain,
        Storage::Fp8 => Format::Fp8,
        Storage::Int8 => Format::Int8,
    }
}

/// Whether two rotations can share a table of cosines and sines.
fn same_angles(a: &Rotation, b: &Rotation) -> bool {
    a.frequencies == b.frequencies && a.amplitude == b.amplitude
}

/// One rotation for each table of angles that the graph needs.
fn angle_tables(graph: &Graph) -> Vec<&Rotation> {
    let mut tables: Vec<&Rotation> = Vec::new();
    for op in graph.blocks.iter().flat_map(|block| &block.ops) {
        let rotation = match op {
            Op::Linear(Linear { epilogue: Epilogue::Qkv(qkv), .. }) => &qkv.rotation,
            Op::LatentStore { rotation, .. }
            | Op::IndexStore { rotation, .. }
            | Op::Select { rotation, .. }
            | Op::Absorb { rotation, .. } => rotation,
            _ => continue,
        };
        if !tables.iter().any(|known| same_angles(known, rotation)) {
            tables.push(rotation);
        }
    }
    tables
}
