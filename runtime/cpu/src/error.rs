//! Why a CPU backend could not start.

use plimsoll_cpu_layout::MAX_THREADS;

/// A start-up error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] plimsoll_checkpoint::Error),
    #[error("{variable} is `{wanted}`, but this processor has only: {available}")]
    Isa { variable: &'static str, wanted: String, available: String },
    #[error("the number of threads must be from 1 to {MAX_THREADS}, not {0}")]
    ThreadCount(usize),
    #[error("cannot start a compute thread: {0}")]
    Thread(std::io::Error),
    #[error("cannot reserve {bytes} bytes for {what}: {cause}")]
    Memory { what: &'static str, bytes: usize, cause: std::io::Error },
    #[error("the generated code and its plan disagree about {0}")]
    Plan(&'static str),
}
