//! Finds, downloads, checks and reads Plimsoll's checkpoints.
//!
//! Only safetensors and JSON are ever parsed: pickles and remote code never load.

mod digest;
mod error;
mod grid;
mod hub;
mod mapping;
mod matrix;
mod quantised;
mod random;
mod shard;
mod stamp;
#[cfg(test)]
mod tests;
mod tied;
mod unread;
mod vector;
mod weights;

pub use error::Error;
pub use hub::{Hub, Resolved};
pub use matrix::Matrix;
pub use unread::matches;
pub use weights::{Weights, tensor_types};

/// The result of anything that reads a checkpoint.
pub type Result<T> = std::result::Result<T, Error>;

const CONFIG: &str = "config.json";
/// Where ModelOpt says how a checkpoint is quantised.
pub const QUANTISATION: &str = "hf_quant_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// The other files that can change an answer, where a checkpoint has them.
const EXTRAS: [&str; 6] = [
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    QUANTISATION,
];
