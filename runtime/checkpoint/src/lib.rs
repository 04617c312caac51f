//! Finds, downloads, checks and reads Plimsoll's checkpoints.
//!
//! Only safetensors and JSON are ever parsed: pickles and remote code never load.

mod error;
mod matrix;
mod random;
mod shard;
mod weights;

pub use error::Error;
pub use matrix::{FP8_BLOCK, Fp8Matrix, Matrix};
pub use weights::Weights;

/// The result of anything that reads a checkpoint.
pub type Result<T> = std::result::Result<T, Error>;
