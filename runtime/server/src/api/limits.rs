//! What one request may ask for. `docs/api.md` states each of these.

use plimsoll_capacity::{Hosting, Tokens};

/// How deeply a body's arrays and objects may nest.
pub const JSON_DEPTH: usize = 64;
/// Prompts times `n`.
pub const CHOICES: usize = 256;
pub const N: u32 = 128;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 1_024;
pub const LOGIT_BIASES: usize = 4_096;
pub const TOOLS: usize = 256;
pub const TOOL_NAME_BYTES: usize = 128;
/// It is written once and repeated for each member, which [`preparation_bytes`] must cover.
pub const NAMESPACE_BYTES: usize = 64;
/// The JSON text of everything that one grammar is compiled from.
pub const SCHEMA_BYTES: usize = 256 << 10;
pub const CACHE_SALT_BYTES: usize = 1_024;
/// A name by which a request can be aborted.
pub const NAME_BYTES: usize = 256;
/// The tokens that a stream's reader may fall behind before it is cut off.
pub const UNREAD_TOKENS: usize = 16_384;

pub fn body_bytes(window: usize) -> usize {
    Hosting::body_bytes(Tokens(window as u64)) as usize
}

/// A parsed value takes far more memory than its text, so their number has a limit of its own.
pub fn json_values(window: usize) -> usize {
    (1 << 18).max(4 * window)
}

/// The log-probabilities, or the echoed tokens, that a reply which is not streamed may hold. One
/// choice always fits.
pub fn reply_entries(window: usize) -> usize {
    (1 << 20).max((plimsoll_engine::step::MAX_TOP + 1) * window)
}

/// What parsing, rendering and tokenizing a body of this size may take, however it is shaped.
pub fn preparation_bytes(body_bytes: usize) -> usize {
    512 * (1_024 + body_bytes)
}
