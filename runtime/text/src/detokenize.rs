//! Tokens to text, one token at a time.

use crate::Tokenizer;
use crate::vocabulary::{Kind, Spelling};

/// Turns tokens into whole characters. Its output, joined, is the lossy UTF-8 reading of the
/// tokens' bytes, wherever the tokens cut them.
#[derive(Clone, Default)]
pub struct Detokenizer {
    /// The start of a character: at most three bytes between calls.
    partial: Vec<u8>,
    strip_space: bool,
    special: bool,
}

impl Detokenizer {
    /// For tokens that start a text. Special tokens are left out.
    pub fn reply(tokenizer: &Tokenizer) -> Detokenizer {
        let strip_space = tokenizer.spelling == Spelling::Pieces { leading_space: true };
        Detokenizer { strip_space, ..Detokenizer::default() }
    }

    /// For tokens that continue a text, so that a first space is kept.
    pub fn continuation() -> Detokenizer {
        Detokenizer::default()
    }

    /// Writes the markers of special tokens too.
    pub fn with_special(self) -> Detokenizer {
        Detokenizer { special: true, ..self }
    }

    /// Appends the characters that this token completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32, out: &mut String) {
        if !self.special && tokenizer.vocabulary.kind(id) == Kind::Special {
            return;
        }
        let mut bytes = tokenizer.bytes(id);
        if !bytes.is_empty() && std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend_from_slice(bytes);

        let mut used = 0;
        for chunk in self.partial.utf8_chunks() {
            out.push_str(chunk.valid());
            used += chunk.valid().len();
            let invalid = chunk.invalid();
            let unfinished = used + invalid.len() == self.partial.len()
                && !str::from_utf8(invalid).is_err_and(|error| error.error_len().is_some());
            if !unfinished {
                out.push(char::REPLACEMENT_CHARACTER);
                used += invalid.len();
            }
        }
        self.partial.drain(..used);
    }

    /// Ends the text. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self, out: &mut String) {
        if !self.partial.is_empty() {
            self.partial.clear();
            out.push(char::REPLACEMENT_CHARACTER);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{Checkpoint, check};

    fn joined(tokenizer: &Tokenizer, mut detokenizer: Detokenizer, ids: &[u32]) -> String {
        let mut text = String::new();
        ids.iter().for_each(|&id| detokenizer.push(tokenizer, id, &mut text));
        detokenizer.finish(&mut text);
        text
    }

    #[test]
    fn any_tokens_give_the_lossy_reading_of_their_bytes() {
        for checkpoint in [Checkpoint::byte_level(), Checkpoint::byte_fallback()] {
            let tokenizer = checkpoint.load().tokenizer;
            check(prop::collection::vec(0..400u32, 0..40), |ids| {
                let bytes: Vec<u8> =
                    ids.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect();
                let text = joined(&tokenizer, Detokenizer::continuation().with_special(), &ids);
                assert_eq!(text, String::from_utf8_lossy(&bytes));
            });
        }
    }

    #[test]
    fn a_reply_keeps_markup_and_omits_special_and_unknown_tokens() {
        let tokenizer = Checkpoint::byte_level().load().tokenizer;
        let mut ids = tokenizer.encode("<think>é<|im_end|>", 99).unwrap();
        ids.insert(2, u32::MAX);
        assert_eq!(joined(&tokenizer, Detokenizer::reply(&tokenizer), &ids), "<think>é");
    }

    #[test]
    fn an_added_word_is_spelt_as_the_other_tokens_are() {
        let tokenizer = Checkpoint::byte_fallback().load().tokenizer;
        let id = tokenizer.id("▁▁").unwrap();
        assert_eq!(joined(&tokenizer, Detokenizer::continuation(), &[id]), "  ");
    }

    #[test]
    fn the_added_first_space_is_dropped_from_a_reply_but_not_from_a_continuation() {
        let tokenizer = Checkpoint::byte_fallback().load().tokenizer;
        let ids = tokenizer.encode("a b", 99).unwrap();
        assert_eq!(joined(&tokenizer, Detokenizer::reply(&tokenizer), &ids), "a b");
        assert_eq!(joined(&tokenizer, Detokenizer::continuation(), &ids), " a b");
    }
}
