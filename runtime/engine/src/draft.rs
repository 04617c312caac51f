//! Guesses at a reply's next tokens. They run as extra rows, and can change only its speed.

/// Called on the engine's thread, with one request's own tokens and nothing else.
pub trait Drafter: Send {
    /// Appends the tokens that it expects after `reply`. Those past the first `most` are ignored.
    fn draft(&mut self, prompt: &[u32], reply: &[u32], most: usize, drafts: &mut Vec<u32>);
}
