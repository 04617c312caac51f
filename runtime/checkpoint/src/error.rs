//! What can be wrong with a checkpoint.

use std::io;
use std::path::{Path, PathBuf};

/// Why a checkpoint cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} holds no weights: there is no model.safetensors or model.safetensors.index.json", .0.display())]
    NoWeights(PathBuf),
    #[error("{} is a pickle, which can run code and is never loaded; convert it to safetensors", .0.display())]
    Pickle(PathBuf),
    #[error("{} is cut short: it has {found} bytes and needs {needed}", path.display())]
    CutShort { path: PathBuf, found: u64, needed: u64 },
    #[error("{} changed while the model was loading; start again once it is in place", .0.display())]
    Changed(PathBuf),
    #[error("{} is not valid: {reason}", path.display())]
    Malformed { path: PathBuf, reason: String },
    #[error("the spec needs the tensor {0}, which the checkpoint lacks")]
    MissingTensor(String),
    #[error("the tensor {name} has the shape {found:?}, but the spec needs {needed:?}")]
    Shape { name: String, found: Vec<usize>, needed: Vec<usize> },
    #[error("the tensor {name} is stored as {found}, but the spec needs {needed}")]
    Format { name: String, found: String, needed: &'static str },
    #[error("the spec reads outputs or experts that the tensor {0} cannot have")]
    Part(String),
    #[error(
        "the spec has {0} quantised, but the checkpoint holds it as floats; name its module in \
         `except` of `matrices`"
    )]
    NotQuantised(String),
    #[error(
        "the spec has {0} as floats, but the checkpoint holds it quantised; `plimsoll import` of \
         its folder writes the `matrices` that it needs"
    )]
    Quantised(String),
    #[error("the tensor {name} holds a scale that {needed}")]
    Scale { name: String, needed: &'static str },
    #[error("the tensor {0} holds a value that is not finite")]
    NotFinite(String),
    #[error("the checkpoint differs from the spec, which has no use for {0}")]
    Unread(String),
    #[error(
        "the spec ties the head to the embedding, but the checkpoint's {head} differs from its \
         {embedding} in row {row}; use it with `head = untied`, or name it in `unread`"
    )]
    Untied { head: String, embedding: String, row: usize },
    #[error("{0}")]
    Hub(String),
    /// The hub could not be asked, or may answer later.
    #[error("{0}")]
    Unreachable(String),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn format(name: &str, found: safetensors::Dtype, needed: &'static str) -> Self {
        Self::Format { name: name.into(), found: format!("{found:?}"), needed }
    }

    pub(crate) fn malformed(path: &Path, reason: impl ToString) -> Self {
        Self::Malformed { path: path.to_owned(), reason: reason.to_string() }
    }
}
