//! The bytes that each token stands for.

use serde_json::Value;

/// How a vocabulary writes bytes as text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// Each byte is one printable character, as in GPT-2.
    ByteLevel,
    /// Text is itself, `▁` is a space and `<0x0A>` is a byte, as in SentencePiece.
    Pieces {
        /// Encoding puts a space before the text, which decoding takes off again.
        leading_space: bool,
    },
}

impl Spelling {
    /// Reads the `decoder` of a `tokenizer.json`.
    pub fn of(decoder: &Value) -> Result<Spelling, String> {
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(decoder), |all| all);
        let mut leading_space = false;
        for step in steps {
            match step["type"].as_str().unwrap_or("null") {
                "ByteLevel" => return Ok(Spelling::ByteLevel),
                "ByteFallback" | "Fuse" => {}
                "Replace" if step["pattern"]["String"] == "▁" && step["content"] == " " => {}
                "Metaspace" => leading_space = step["prepend_scheme"] != "never",
                "Strip" => leading_space = step["start"] == 1,
                other => {
                    return Err(format!(
                        "its decoder is {other}; byte-level and byte-fallback ones are supported"
                    ));
                }
            }
        }
        Ok(Spelling::Pieces { leading_space })
    }

    pub fn bytes(self, token: &str) -> Vec<u8> {
        match self {
            Spelling::ByteLevel => {
                token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into())
            }
            Spelling::Pieces { .. } => {
                let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match hex.filter(|hex| hex.len() == 2).map(|hex| u8::from_str_radix(hex, 16)) {
                    Some(Ok(byte)) => vec![byte],
                    _ => token.replace('▁', " ").into(),
                }
            }
        }
    }
}

/// Printable Latin-1 characters stand for themselves; the other 68 bytes follow from U+0100.
pub(crate) fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

/// What a token is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    /// A control token that is part of a reply's text, such as `<think>`.
    Markup,
    /// A control token that replies leave out, such as `<|im_end|>`.
    Special,
}

/// Every token's bytes and kind, by id.
#[derive(Default)]
pub(crate) struct Vocabulary {
    bytes: Vec<u8>,
    /// Where each token's bytes end.
    ends: Vec<usize>,
    kinds: Vec<Kind>,
}

impl Vocabulary {
    /// Adds the token with the next id.
    pub fn push(&mut self, bytes: &[u8], kind: Kind) {
        self.bytes.extend_from_slice(bytes);
        self.ends.push(self.bytes.len());
        self.kinds.push(kind);
    }

    /// Empty for an id that the model has and the tokenizer does not.
    pub fn bytes(&self, id: u32) -> &[u8] {
        let id = id as usize;
        let Some(&end) = self.ends.get(id) else { return &[] };
        &self.bytes[id.checked_sub(1).map_or(0, |before| self.ends[before])..end]
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Text)
    }
}
