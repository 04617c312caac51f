//! What the macros expand to.

use std::path::{Path, PathBuf};

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};

use crate::{measure, read, rust};

/// What a macro's call stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A `main` function.
    Main,
    /// An expression of type `&'static Deployment`.
    Engine,
}

/// Compiles the spec at `path`, which is relative to `root`. An error is reported at `span`.
pub fn expand(
    form: Form,
    root: &Path,
    path: &Path,
    deployment: Option<&str>,
    span: Span,
) -> TokenStream {
    let mut files: Vec<PathBuf> = Vec::new();
    let mut tracked = |path: &Path| {
        let path = root.join(path);
        read(&path).inspect(|_| files.push(path))
    };
    let items = plimsoll_dsl::check(path, &mut tracked, measure)
        .map_err(|errors| errors.to_string())
        .and_then(|plans| plimsoll_dsl::select(plans, deployment))
        .and_then(|plan| rust::emit(&plan));
    let value = match items {
        Ok(items) => quote!(#items &DEPLOYMENT),
        Err(message) => {
            // The compiler adds its own "error: ".
            let message = message.strip_prefix("error: ").unwrap_or(&message).trim_end();
            quote_spanned!(span=> ::core::compile_error!(#message))
        }
    };
    // Including a file makes Cargo rebuild when it changes.
    let files = files.iter().filter_map(|path| path.to_str());
    let value = quote!({
        #(const _: &[u8] = ::core::include_bytes!(#files);)*
        #value
    });
    match form {
        Form::Engine => value,
        Form::Main => quote! {
            fn main() -> ::std::process::ExitCode {
                ::plimsoll::__private::main(#value)
            }
        },
    }
}
