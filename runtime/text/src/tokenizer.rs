//! Text to tokens, by the stages of a `tokenizer.json`.
//!
//! The stages are the `tokenizers` crate's. They are driven from here so that a marker can be
//! kept as text, and so that a character without a token is an error instead of a gap.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, AddedVocabulary, Encoding, Model, NormalizerWrapper, OffsetReferential, OffsetType,
    PostProcessor, PostProcessorWrapper, PreTokenizer, PreTokenizerWrapper, Token,
};

use crate::format::TEXT_MARKERS;
use crate::seal::{Control, Controls, Piece};
use crate::vocabulary::{Kind, Spelling, Vocabulary};
use crate::{Detokenizer, TextError};

/// No real vocabulary comes near this; the tables are indexed by id.
const MAX_TOKEN_ID: u32 = 1 << 24;

/// A prompt is counted exactly up to twice the window, or up to this many tokens if that is more.
const ALWAYS_COUNTED: usize = 32_768;

/// The bytes encoded at a time, to find out whether a very long text is worth encoding whole.
const TRIAL_BYTES: usize = 32_768;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    #[serde(default)]
    pre_tokenizer: Value,
    post_processor: Option<PostProcessorWrapper>,
    #[serde(default)]
    decoder: Value,
    model: BPE,
}

/// A byte-pair tokenizer, byte-level or with byte fallback.
pub struct Tokenizer {
    model: BPE,
    normalizer: Option<NormalizerWrapper>,
    /// For text at the start of a prompt, and for text after a control token.
    opening: Option<PreTokenizerWrapper>,
    continuing: Option<PreTokenizerWrapper>,
    /// The added tokens: all of them, and with control tokens left as text.
    added: AddedVocabulary,
    added_text: AddedVocabulary,
    controls: Arc<Controls>,
    unknown: Option<u32>,
    /// What the post-processor puts before and after every text.
    surroundings: (Vec<u32>, Vec<u32>),
    pub(crate) vocabulary: Vocabulary,
    pub(crate) spelling: Spelling,
}

impl Tokenizer {
    /// `template` and the `special` markers of the configuration help to tell control tokens from
    /// added words.
    pub(crate) fn parse(json: &str, template: &str, special: &[&str]) -> Result<Tokenizer, String> {
        let file: File = serde_json::from_str(json)
            .map_err(|error| format!("not a byte-pair (BPE) tokenizer: {error}"))?;
        let File { mut added_tokens, normalizer, mut model, .. } = file;
        // The word cache would keep one tenant's words, and let another time them.
        model.resize_cache(0);
        model.dropout = None;
        for token in &mut added_tokens {
            token.special |= special.contains(&token.content.as_str());
        }
        let mut added = AddedVocabulary::new();
        added.add_tokens(added_tokens, &model, normalizer.as_ref()).map_err(|e| e.to_string())?;

        let tokens = added.get_added_tokens_decoder();
        let controls = || tokens.iter().filter(|(_, token)| kind(token, template) != Kind::Text);
        let mut added_text = added.clone();
        let as_special = controls().map(|(_, token)| token.clone().special(true));
        added_text
            .add_tokens(as_special, &model, normalizer.as_ref())
            .map_err(|e| e.to_string())?;
        added_text.set_encode_special_tokens(true);

        let spelling = Spelling::of(&file.decoder)?;
        let size = (model.get_vocab_size() as u32).min(MAX_TOKEN_ID) + tokens.len() as u32;
        let mut vocabulary = Vocabulary::default();
        let mut found = 0;
        for id in 0..MAX_TOKEN_ID {
            if id >= size && found == model.get_vocab_size() {
                break;
            }
            let word = model.id_to_token(id);
            found += usize::from(word.is_some());
            match tokens.get(&id).map(|token| (&token.content, kind(token, template))) {
                // Gemma adds its runs of spaces, and spells them as its other tokens do.
                Some((word, Kind::Text)) if spelling != Spelling::ByteLevel => {
                    vocabulary.push(&spelling.bytes(word), Kind::Text);
                }
                Some((word, kind)) => vocabulary.push(word.as_bytes(), kind),
                None => vocabulary.push(&spelling.bytes(&word.unwrap_or_default()), Kind::Text),
            }
        }
        if found != model.get_vocab_size() {
            return Err(format!("its token ids must be distinct and below {MAX_TOKEN_ID}"));
        }

        let pre_tokenizer = |json: &str| serde_json::from_str(json).map_err(|e| e.to_string());
        let opening = file.pre_tokenizer.to_string();
        let continuing =
            opening.replace(r#""prepend_scheme":"first""#, r#""prepend_scheme":"never""#);
        Ok(Tokenizer {
            opening: pre_tokenizer(&opening)?,
            continuing: pre_tokenizer(&continuing)?,
            controls: Controls::new(controls().map(|(&id, token)| Control {
                id,
                marker: token.content.clone(),
                strips_before: token.lstrip,
                strips_after: token.rstrip,
            }))
            .into(),
            unknown: model.unk_token.as_ref().and_then(|token| model.token_to_id(token)),
            surroundings: surroundings(file.post_processor).map_err(|e| e.to_string())?,
            model,
            normalizer,
            added,
            added_text,
            vocabulary,
            spelling,
        })
    }

    /// The token that is spelt so in the vocabulary.
    pub fn id(&self, token: &str) -> Option<u32> {
        self.added.token_to_id(token, &self.model)
    }

    /// A token's bytes, which need not be whole characters. Empty for an id beyond the tokenizer.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.vocabulary.bytes(id)
    }

    /// The text of a whole sequence, markers included.
    pub fn decode(&self, ids: &[u32]) -> String {
        let (mut detokenizer, mut text) = (Detokenizer::reply(self).with_special(), String::new());
        ids.iter().for_each(|&id| detokenizer.push(self, id, &mut text));
        detokenizer.finish(&mut text);
        text
    }

    /// How many tokens [`Text::encode_prompt`](crate::Text::encode_prompt) puts before and after
    /// a prompt's own.
    pub fn surrounding_counts(&self) -> (usize, usize) {
        (self.surroundings.0.len(), self.surroundings.1.len())
    }

    pub(crate) fn controls(&self) -> &Arc<Controls> {
        &self.controls
    }

    pub(crate) fn surround(&self, ids: Vec<u32>) -> Vec<u32> {
        let (before, after) = &self.surroundings;
        [before.as_slice(), &ids, after].concat()
    }

    /// Encodes text whose markers are control tokens.
    pub(crate) fn encode(&self, text: &str, window: usize) -> Result<Vec<u32>, TextError> {
        let mut ids = Vec::new();
        self.append_within(&self.added, text, window, &mut ids)?;
        Ok(ids)
    }

    /// Encodes control tokens, and text between them whose markers are only text.
    pub(crate) fn encode_pieces<'a>(
        &self,
        pieces: impl Iterator<Item = Piece<'a>>,
        window: usize,
    ) -> Result<Vec<u32>, TextError> {
        let mut ids = Vec::new();
        for piece in pieces {
            self.append_within(&self.added_text, &piece.text, window, &mut ids)?;
            ids.extend(piece.control);
        }
        Ok(ids)
    }

    /// Encoding takes some hundred bytes of memory for each byte of text, so a text that may be far
    /// over the window is first counted in parts, until the rest is too short to matter.
    fn append_within(
        &self,
        added: &AddedVocabulary,
        text: &str,
        window: usize,
        ids: &mut Vec<u32>,
    ) -> Result<(), TextError> {
        let counted = window.saturating_mul(2).max(ALWAYS_COUNTED);
        let (mut estimate, mut rest) = (ids.len(), text);
        while rest.len() / 4 > counted && estimate <= counted {
            let (part, after) = rest.split_at(rest.floor_char_boundary(TRIAL_BYTES));
            let mut trial = Vec::new();
            self.append(added, part, &mut trial)?;
            (estimate, rest) = (estimate + trial.len(), after);
        }
        if estimate > counted {
            return Err(TextError::FarTooLong { counted, window });
        }
        self.append(added, text, ids)
    }

    fn append(
        &self,
        added: &AddedVocabulary,
        text: &str,
        ids: &mut Vec<u32>,
    ) -> Result<(), TextError> {
        let failed = |error: tokenizers::Error| TextError::Tokenizer(error.to_string());
        if self.append_if_whole(added, text, ids).map_err(failed)? {
            return Ok(());
        }
        let mut seen = HashSet::new();
        for character in text.chars().filter(|&character| seen.insert(character)) {
            let alone = character.to_string();
            if !self.append_if_whole(added, &alone, &mut Vec::new()).map_err(failed)? {
                return Err(TextError::NoToken(character));
            }
        }
        Err(TextError::Tokenizer("part of the text has no token".into()))
    }

    /// False if the tokens would leave out part of the text.
    fn append_if_whole(
        &self,
        added: &AddedVocabulary,
        text: &str,
        ids: &mut Vec<u32>,
    ) -> tokenizers::Result<bool> {
        if text.is_empty() {
            return Ok(true);
        }
        let mut words = added.extract_and_normalize(self.normalizer.as_ref(), text);
        if let Some(stage) = if ids.is_empty() { &self.opening } else { &self.continuing } {
            stage.pre_tokenize(&mut words)?;
        }
        for (word, _, known) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match known {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None if self.append_word(word, ids)? => {}
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    fn append_word(&self, word: &str, ids: &mut Vec<u32>) -> tokenizers::Result<bool> {
        let tokens = self.model.tokenize(word)?;
        for token in &tokens {
            if Some(token.id) == self.unknown {
                return Ok(false);
            }
            // Some vocabularies can reach a marker by merges too. Two halves of it cannot.
            let halves = token.value.split_at(token.value.ceil_char_boundary(1));
            if self.vocabulary.kind(token.id) == Kind::Text {
                ids.push(token.id);
            } else if halves.1.is_empty()
                || !(self.append_word(halves.0, ids)? && self.append_word(halves.1, ids)?)
            {
                return Ok(false);
            }
        }
        // Offsets are sums of the tokens' lengths, so a skipped character leaves them short.
        Ok(tokens.last().map_or(0, |token| token.offsets.1) == word.len())
    }
}

/// Checkpoints often leave `<think>` and its like unmarked, beside added tokens that are ordinary
/// words, runs of spaces or HTML tags. Markup is what has brackets and a part in the format.
fn kind(token: &AddedToken, template: &str) -> Kind {
    let marker = token.content.as_str();
    let bracketed = marker.starts_with(['<', '[', '｜'])
        && marker.ends_with(['>', ']', '｜'])
        && marker.chars().count() > 2;
    if TEXT_MARKERS.contains(&marker) {
        Kind::Markup
    } else if token.special {
        Kind::Special
    } else if bracketed && (marker.contains(['|', '｜']) || template.contains(marker)) {
        Kind::Markup
    } else {
        Kind::Text
    }
}

fn surroundings(stage: Option<PostProcessorWrapper>) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    let Some(stage) = stage else { return Ok(Default::default()) };
    let text = Encoding::from_tokens(vec![Token::new(u32::MAX, "a".into(), (0, 1))], 0);
    let whole = stage.process(text, None, true)?;
    let mut sides = whole.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
    Ok((sides.next().unwrap_or_default(), sides.next().unwrap_or_default()))
}

#[cfg(test)]
mod tests;
