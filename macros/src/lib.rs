//! The procedural macros that compile Plimsoll specs. The `plimsoll` crate documents them.

use std::path::{Path, PathBuf};

use plimsoll_codegen::Form;
use proc_macro::TokenStream;
use syn::punctuated::Punctuated;
use syn::{LitStr, Token, parse_macro_input};

#[proc_macro]
pub fn main(arguments: TokenStream) -> TokenStream {
    expand(Form::Main, arguments)
}

#[proc_macro]
pub fn engine(arguments: TokenStream) -> TokenStream {
    expand(Form::Engine, arguments)
}

fn expand(form: Form, arguments: TokenStream) -> TokenStream {
    let arguments =
        parse_macro_input!(arguments with Punctuated::<LitStr, Token![,]>::parse_terminated);
    let (Some(path), 1..=2) = (arguments.first(), arguments.len()) else {
        let usage = "expected a spec's path and, if it has several deployments, the name of one";
        return syn::Error::new(proc_macro2::Span::call_site(), usage).into_compile_error().into();
    };
    let root = PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
    let deployment = arguments.get(1).map(LitStr::value);
    plimsoll_codegen::expand(
        form,
        &root,
        Path::new(&path.value()),
        deployment.as_deref(),
        path.span(),
    )
    .into()
}
