//! Each op of the graph as a call that loads it. Names from a spec appear only as string literals.

use std::fmt::Debug;

use plimsoll_cpu_layout::Form;
use plimsoll_ir::*;
use proc_macro2::{Ident, Literal, TokenStream};
use quote::{format_ident, quote};

use super::weights::{matrix, vector};
use crate::option;

/// The name of a variant that has no fields.
pub(super) fn variant(value: impl Debug) -> Ident {
    format_ident!("{}", format!("{value:?}"))
}

pub(super) fn number(value: u64) -> Literal {
    Literal::u64_unsuffixed(value)
}

pub(super) fn norm(Norm { gain, eps }: &Norm) -> TokenStream {
    let gain = vector(gain);
    quote!(Norm(#gain, #eps))
}

fn activation(activation: Activation) -> TokenStream {
    match activation {
        Activation::Clamped(limit) => quote!(Activation::Clamped(#limit)),
        Activation::Silu | Activation::Gelu | Activation::Sigmoid => {
            let activation = variant(activation);
            quote!(Activation::#activation)
        }
    }
}

fn store(store: StoreId) -> Literal {
    number(store.0 as u64)
}

/// `op::<dimensions>::load(loader, arguments)`.
fn load(op: &str, dimensions: &[u64], arguments: TokenStream) -> TokenStream {
    let (op, dimensions) = (format_ident!("{op}"), dimensions.iter().copied().map(number));
    quote!(#op::<#(#dimensions),*>::load(loader, #arguments))
}

fn matrices(parts: &[Projection]) -> TokenStream {
    let biases = parts.iter().flat_map(|part| &part.bias).map(vector);
    let parts = parts.iter().map(|part| matrix(&part.matrix));
    quote!(Matrices { parts: &[#(#parts),*], biases: &[#(#biases),*] })
}

pub(super) struct Emitter<'a> {
    pub graph: &'a Graph,
    pub layout: &'a Layout,
}

impl Emitter<'_> {
    pub fn at(&self, value: ValueId) -> TokenStream {
        self.view(&self.graph.whole(value))
    }

    fn view(&self, view: &View) -> TokenStream {
        let Value { width, element, .. } = self.graph.values[view.value.0];
        let size = element.bytes();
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
        let (table, pairing) =
            (number(self.graph.table_of(rotation) as u64), variant(rotation.pairing));
        quote!(Rotation(angles[#table], Pairing::#pairing))
    }

    pub fn op(&self, block: &Block, op: &Op) -> TokenStream {
        let at = |value: ValueId| self.at(value);
        let hidden = self.graph.embedding.columns;
        match op {
            Op::Linear(linear) => self.linear(block, linear),
            Op::Map(map) => self.map(map),
            Op::Write(op) => {
                let (input, norm, store) = (self.view(&op.input), norm(&op.norm), store(op.store));
                let (bias, rotation) = (optional(&op.bias), self.rotation(&op.rotation));
                let sizes = [op.input.width, op.norm.gain.length, op.turned];
                load("Write", &sizes, quote!(#input, #norm, #bias, #rotation, #store))
            }
            Op::Attention(attention) => self.attention(block, attention),
            Op::Select(op) => {
                let values = [self.view(&op.query), self.view(&op.weights), at(op.out)];
                let (rotation, keys) = (self.rotation(&op.rotation), store(op.keys));
                let top_k = self.graph.whole(op.out).width;
                let sizes = [op.weights.width, block.stores[op.keys.0].dim, top_k];
                load("Select", &sizes, quote!(#rotation, [#(#values),*], #keys))
            }
            Op::Absorb(Absorb { shape, query, kv_up, rotation, out }) => {
                let (matrix, rotation) = (matrix(kv_up), self.rotation(rotation));
                let (query, out) = (self.view(query), at(*out));
                let sizes = [shape.heads, shape.kv_rank, shape.nope_dim, shape.rope_dim];
                load("Absorb", &sizes, quote!(#matrix, #rotation, [#query, #out]))
            }
            Op::Expand(Expand { shape, input, kv_up, out }) => {
                let (matrix, [input, out]) = (matrix(kv_up), [*input, *out].map(at));
                let sizes = [shape.heads, shape.kv_rank, shape.value_dim];
                load("Expand", &sizes, quote!(#matrix, [#input, #out]))
            }
            Op::Route(op @ Route { experts, logit_scale, normalise, scale, .. }) => {
                let (bias, logits) = (optional(&op.bias), self.view(&op.logits));
                let (groups, scales) =
                    ([op.groups, op.kept_groups].map(number), optional(&op.expert_scales));
                let routing = quote!(Routing {
                    logit_scale: #logit_scale,
                    bias: #bias,
                    groups: [#(#groups),*],
                    normalise: #normalise,
                    scale: #scale,
                    expert_scales: #scales,
                });
                let [choices, weights] = [op.choices, op.weights].map(at);
                let sizes = [experts.count, experts.active];
                load("Route", &sizes, quote!(#routing, #logits, #choices, #weights))
            }
            Op::ExpertsUp(op @ ExpertsUp { experts, gate, up, .. }) => {
                let input = self.input(&op.input);
                let (pair, values) = ([gate, up].map(matrix), [op.choices, op.out].map(at));
                let activation = activation(op.activation);
                let biases = op.biases.iter().flatten().map(vector);
                let matrices = quote!([#(#pair),*], &[#(#biases),*]);
                let arguments = quote!(#input, #matrices, #activation, [#(#values),*]);
                load("ExpertsUp", &[hidden, gate.rows, experts.count, experts.active], arguments)
            }
            Op::ExpertsDown(op @ ExpertsDown { experts, down, .. }) => {
                let values = [op.input, op.choices, op.weights, op.parts, op.out].map(at);
                let sizes = [hidden, down.columns, experts.count, experts.active];
                let (down, bias, adds) =
                    (matrix(down), op.bias.iter().map(vector), op.out == RESIDUAL);
                load("ExpertsDown", &sizes, quote!(#down, &[#(#bias),*], [#(#values),*], #adds))
            }
            Op::Convolve(op) => {
                let (input, out, store) = (self.view(&op.input), at(op.out), store(op.store));
                let (sizes, taps) =
                    ([op.input.width, op.taps.len() as u64], op.taps.iter().map(vector));
                load("Convolve", &sizes, quote!([#(#taps),*], [#input, #out], #store))
            }
            Op::Delta(op) => {
                let Store { heads, dim, .. } = block.stores[op.store.0];
                let sizes = [op.key_heads, heads, op.key_dim, dim / op.key_dim];
                let values =
                    [at(op.input), self.view(&op.step), self.view(&op.strength), at(op.out)];
                let (vectors, store) = ([&op.rate, &op.step_bias].map(vector), store(op.store));
                load("Delta", &sizes, quote!([#(#vectors),*], [#(#values),*], #store))
            }
        }
    }

    fn map(&self, Map { input, function, out }: &Map) -> TokenStream {
        let function = match function {
            Function::Copy => quote!(Copy),
            Function::Normalise(gain) => {
                let norm = norm(gain);
                quote!(Normalise(#norm))
            }
            Function::Gate(by, up) => {
                let is_narrow = self.graph.values[up.value.0].element != Element::F32;
                let (activation, up) = (activation(*by), self.view(up));
                quote!(Gate { by: #activation, up: #up, is_narrow: #is_narrow })
            }
            Function::Add(other) => {
                let other = self.view(other);
                quote!(Add(#other))
            }
            Function::Weigh(by) => {
                let by = self.view(by);
                quote!(Weigh(#by))
            }
            Function::Scale(by) => {
                let by = vector(by);
                quote!(Scale(#by))
            }
        };
        let how = match (*out == RESIDUAL, self.graph.values[out.0].element == Element::F32) {
            (true, _) => quote!(Add),
            (false, true) => quote!(Store),
            (false, false) => quote!(Narrow),
        };
        let (from, out) = (self.view(input), self.at(*out));
        load("Map", &[input.width], quote!(#from, Function::#function, Out::#how(#out)))
    }

    fn attention(&self, block: &Block, op: &Attention) -> TokenStream {
        let (Store { heads: kv_heads, dim, .. }, scale) = (block.stores[op.keys.0], op.scale);
        let [query, out] = [op.query, op.out].map(|value| self.at(value));
        let [keys, values] = [op.keys, op.values].map(store);
        if Form::of(block, op.keys) != Form::Rows {
            let (cap, sinks) = (option(op.cap), optional(&op.sinks));
            let arguments = quote!((#scale, #cap), #sinks, [#query, #out], [#keys, #values]);
            return load("Attention", &[op.heads, kv_heads, dim], arguments);
        }
        let selection = option(op.selection.map(|value| {
            let (at, top_k) = (self.at(value), number(self.graph.whole(value).width));
            quote!((#at, #top_k))
        }));
        let sizes = [op.heads, op.value_dim, dim - op.value_dim];
        load("LatentAttention", &sizes, quote!(#scale, #selection, [#query, #out], #keys))
    }

    fn linear(&self, block: &Block, Linear { input, parts, epilogue }: &Linear) -> TokenStream {
        let (inputs, input, matrices) = (input.view.width, self.input(input), matrices(parts));
        let outputs = parts.iter().map(|part| part.matrix.rows).sum();
        let plain = |accumulate: bool, out: ValueId| {
            let (inputs, outputs, out) = (number(inputs), number(outputs), self.at(out));
            quote!(Linear::<#inputs, #outputs, #accumulate>::load(loader, #input, #matrices, #out))
        };
        match epilogue {
            Epilogue::Store(out) => plain(false, *out),
            Epilogue::Residual => plain(true, RESIDUAL),
            Epilogue::Gate(by, out) => {
                let (by, out) = (activation(*by), self.at(*out));
                let pair = parts.iter().map(|part| matrix(&part.matrix));
                let arguments = quote!(#input, [#(#pair),*], #by, #out);
                load("Gate", &[inputs, outputs / 2], arguments)
            }
            Epilogue::Qkv(Qkv { heads, norms, value_norm, rotation, query, keys, values }) => {
                let norms = norms.as_ref().map(|norms| norms.each_ref().map(norm));
                let norms = option(norms.map(|[query, key]| quote!([#query, #key])));
                let value_norm = option(*value_norm);
                let (rotation, query) = (self.rotation(rotation), self.at(*query));
                let (shape, stores) = (block.stores[keys.0], [*keys, *values].map(store));
                let arguments = quote!(#input, #matrices, (#norms, #value_norm), #rotation, #query, [#(#stores),*]);
                load("Qkv", &[inputs, *heads, shape.heads, shape.dim], arguments)
            }
        }
    }
}

fn optional(bias: &Option<Vector>) -> TokenStream {
    option(bias.as_ref().map(vector))
}
