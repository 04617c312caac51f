//! Matrices and vectors as expressions that make them again at load.

use plimsoll_ir::{Encoding, Matrix, Part, Scales, Stored, Vector};
use proc_macro2::TokenStream;
use quote::quote;

use super::ops::{number, variant};
use crate::option;

pub(super) fn matrix(matrix: &Matrix) -> TokenStream {
    let Matrix { ref name, rows, columns, encoding: held, stored: kept, part: within } = *matrix;
    let ([rows, columns], held) = ([rows, columns].map(number), encoding(held));
    let whole = quote!(ir::Matrix::whole(#name, [#rows, #columns], #held));
    if within.is_none() && kept.is_none() {
        return whole;
    }
    let (part, stored) = (option(within.map(part)), option(kept.map(stored)));
    quote!(ir::Matrix { part: #part, stored: #stored, ..#whole })
}

pub(super) fn vector(vector: &Vector) -> TokenStream {
    let Vector { ref name, length, part: within, offset } = *vector;
    let length = number(length);
    let whole = quote!(ir::Vector::whole(#name, #length));
    if within.is_none() && offset == 0.0 {
        return whole;
    }
    let part = option(within.map(part));
    quote!(ir::Vector { part: #part, offset: #offset, ..#whole })
}

fn part(Part { experts, transposed, outputs, first, run, stride }: Part) -> TokenStream {
    let experts = option(experts.map(number));
    let [outputs, first, run, stride] = [outputs, first, run, stride].map(number);
    quote!(ir::Part {
        experts: #experts,
        transposed: #transposed,
        outputs: #outputs,
        first: #first,
        run: #run,
        stride: #stride,
    })
}

fn stored(Stored { packing, encoding: kept }: Stored) -> TokenStream {
    let (packing, encoding) = (variant(packing), encoding(kept));
    quote!(ir::Stored { packing: ir::Packing::#packing, encoding: #encoding })
}

fn encoding(Encoding { element, scales }: Encoding) -> TokenStream {
    let scales = option(scales.map(|Scales { rows, columns, element, zeros, inputs }| {
        let ([rows, columns], element) = ([rows, columns].map(number), variant(element));
        quote!(ir::Scales {
            rows: #rows,
            columns: #columns,
            element: ir::Element::#element,
            zeros: #zeros,
            inputs: #inputs,
        })
    }));
    let element = variant(element);
    quote!(ir::Encoding { element: ir::Element::#element, scales: #scales })
}
