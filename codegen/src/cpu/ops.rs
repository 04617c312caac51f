//! Each op of the graph as a call that loads it. Names from a spec appear only as string literals.

use plimsoll_dsl::model::{Experts, Pairing};
use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};

use super::{format_of, same_angles};
use crate::graph::*;
use crate::option;

pub(super) fn number(value: u64) -> Literal {
    Literal::u64_unsuffixed(value)
}

pub(super) fn format(matrix: &Matrix) -> TokenStream {
    let format = format_ident!("{}", format!("{:?}", format_of(matrix)));
    quote!(Format::#format)
}

pub(super) fn norm(Norm { gain, eps }: &Norm) -> TokenStream {
    let name = &gain.name;
    quote!(Norm(#name, #eps))
}

/// `op::<dimensions>::load(loader, arguments)`.
fn load(op: &str, dimensions: &[u64], arguments: TokenStream) -> TokenStream {
    let (op, dimensions) = (format_ident!("{op}"), dimensions.iter().copied().map(number));
    quote!(#op::<#(#dimensions),*>::load(loader, #arguments))
}

fn matrices(parts: &[Projection]) -> TokenStream {
    let named = |name: &str, length: u64| {
        let length = number(length);
        quote!((#name, #length))
    };
    let format = format(&parts[0].matrix);
    let biases =
        parts.iter().flat_map(|part| &part.bias).map(|bias| named(&bias.name, bias.length));
    let parts = parts.iter().map(|part| named(&part.matrix.name, part.matrix.rows));
    quote!(Matrices { format: #format, parts: &[#(#parts),*], biases: &[#(#biases),*] })
}

pub(super) struct Emitter<'a> {
    pub graph: &'a Graph,
    pub layout: &'a Layout,
    pub tables: &'a [&'a Rotation],
}

impl Emitter<'_> {
    pub fn at(&self, value: ValueId) -> TokenStream {
        self.view(&View { value, offset: 0, width: 0 })
    }

    fn view(&self, view: &View) -> TokenStream {
        let Value { width, element, .. } = self.graph.values[view.value.0];
        let size = self.graph.element_bytes(element);
        let [offset, stride] =
            [self.layout.offset(view.value) + view.offset * size, width * size].map(number);
        quote!(At(#offset, #stride))
    }

    fn input(&self, input: &Input) -> TokenStream {
        let at = self.view(&input.view);
        match input.norm.as_ref().map(norm) {
            Some(norm) => quote!(Input::Normalised(#at, #norm)),
            None => quote!(Input::Ready(#at)),
        }
    }

    fn rotation(&self, rotation: &Rotation) -> TokenStream {
        let before = self.tables.iter().take_while(|table| !same_angles(table, rotation)).count();
        let table = number(before as u64);
        match rotation.pairing {
            Pairing::Halves => quote!(Rotation(angles[#table], Pairing::Halves)),
            Pairing::Neighbours => quote!(Rotation(angles[#table], Pairing::Neighbours)),
        }
    }

    pub fn op(&self, op: &Op) -> TokenStream {
        let at = |value: &ValueId| self.at(*value);
        let hidden = self.graph.embedding.columns;
        let expert_sizes = |experts: &Experts| {
            [hidden, experts.width.into(), experts.count.into(), experts.active.into()]
        };
        match op {
            Op::Linear(linear) => self.linear(linear),
            Op::Attention { shape, scale, query, out } => {
                let [query, out] = [query, out].map(at);
                load(
                    "Attention",
                    &[shape.heads, shape.kv_heads, shape.head_dim],
                    quote!(#scale, #query, #out),
                )
            }
            Op::Route { experts, logits, bias, choices, weights } => {
                let (bias, logits) =
                    (option(bias.as_ref().map(|bias| &bias.name)), self.view(logits));
                let (normalise, scale) = (experts.normalise, experts.scale as f32);
                let routing = quote!(Routing { bias: #bias, normalise: #normalise, scale: #scale });
                let [choices, weights] = [choices, weights].map(at);
                load(
                    "Route",
                    &expert_sizes(experts)[2..],
                    quote!(#routing, #logits, #choices, #weights),
                )
            }
            Op::ExpertsUp { experts, input, choices, gate, up, out } => {
                let (input, format, names) =
                    (self.input(input), format(gate), [&gate.name, &up.name]);
                let [choices, out] = [choices, out].map(at);
                load(
                    "ExpertsUp",
                    &expert_sizes(experts),
                    quote!(#input, [#(#names),*], #format, #choices, #out),
                )
            }
            Op::ExpertsDown { experts, input, choices, weights, down, parts } => {
                let (name, format) = (&down.name, format(down));
                let values = [input, choices, weights, parts, &self.graph.residual].map(at);
                load("ExpertsDown", &expert_sizes(experts), quote!(#name, #format, [#(#values),*]))
            }
            Op::LatentStore { shape, input, norm: gain, rotation } => {
                let (input, norm, rotation) =
                    (self.view(input), norm(gain), self.rotation(rotation));
                load(
                    "LatentStore",
                    &[shape.kv_rank, shape.rope_dim],
                    quote!(#input, #norm, #rotation),
                )
            }
            Op::IndexStore { key, norm: gain, bias, rotation } => {
                let (at, norm, bias, rotation) =
                    (self.view(key), norm(gain), &bias.name, self.rotation(rotation));
                load("IndexStore", &[key.width], quote!(#at, #norm, #bias, #rotation))
            }
            Op::Select { query, weights, head_dim, top_k, rotation, out } => {
                let (rotation, values) =
                    (self.rotation(rotation), [self.view(query), self.view(weights), at(out)]);
                load(
                    "Select",
                    &[weights.width, *head_dim, *top_k],
                    quote!(#rotation, [#(#values),*]),
                )
            }
            Op::Absorb { shape, query, kv_up, rotation, out } => {
                let (matrix, rotation) = (by_head(kv_up, shape), self.rotation(rotation));
                let (query, out) = (self.view(query), at(out));
                let sizes = [shape.heads, shape.kv_rank, shape.nope_dim, shape.rope_dim];
                load("Absorb", &sizes, quote!(#matrix, #rotation, [#query, #out]))
            }
            Op::LatentAttention { shape, scale, query, selection, out } => {
                let selection = option(selection.map(|value| {
                    let (at, top_k) = (self.at(value), number(self.graph.values[value.0].width));
                    quote!((#at, #top_k))
                }));
                let [query, out] = [query, out].map(at);
                let sizes = [shape.heads, shape.kv_rank, shape.rope_dim];
                load("LatentAttention", &sizes, quote!(#scale, #selection, [#query, #out]))
            }
            Op::Expand { shape, input, kv_up, out } => {
                let (matrix, [input, out]) = (by_head(kv_up, shape), [input, out].map(at));
                load(
                    "Expand",
                    &[shape.heads, shape.kv_rank, shape.value_dim],
                    quote!(#matrix, [#input, #out]),
                )
            }
        }
    }

    fn linear(&self, Linear { input, parts, epilogue }: &Linear) -> TokenStream {
        let (inputs, input, matrices) = (input.view.width, self.input(input), matrices(parts));
        let outputs = parts.iter().map(|part| part.matrix.rows).sum();
        let plain = |accumulate: bool, out: ValueId| {
            let (inputs, outputs, out) = (number(inputs), number(outputs), self.at(out));
            quote!(Linear::<#inputs, #outputs, #accumulate>::load(loader, #input, #matrices, #out))
        };
        match epilogue {
            Epilogue::Store(out) => plain(false, *out),
            Epilogue::Residual => plain(true, self.graph.residual),
            Epilogue::SwiGlu(out) => {
                let (format, out) = (format(&parts[0].matrix), self.at(*out));
                let names = parts.iter().map(|part| &part.matrix.name);
                load("SwiGlu", &[inputs, outputs / 2], quote!(#input, [#(#names),*], #format, #out))
            }
            Epilogue::Qkv(Qkv { shape, norms, rotation, query }) => {
                let norms = norms.as_ref().map(|norms| norms.each_ref().map(norm));
                let norms = option(norms.map(|[query, key]| quote!([#query, #key])));
                let (rotation, query) = (self.rotation(rotation), self.at(*query));
                let sizes = [inputs, shape.heads, shape.kv_heads, shape.head_dim];
                load("Qkv", &sizes, quote!(#input, #matrices, #norms, #rotation, #query))
            }
        }
    }
}

/// The name and format of `kv_up`, and the rows that it has for each head.
fn by_head(kv_up: &Matrix, shape: &LatentHeads) -> TokenStream {
    let (name, format, rows) = (&kv_up.name, format(kv_up), number(kv_up.rows / shape.heads));
    quote!(#name, #format, #rows)
}
