//! Fresh text of an exact number of tokens.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, bail, ensure};
use plimsoll_text::Text;

/// The lowest token ids are searched for words.
const SEARCHED_TOKENS: u32 = 20_000;
const MARKER_LETTERS: usize = 16;
/// Any run of this many of the marker's letters counts as a leak.
const TELLING_LETTERS: usize = 8;
/// A variation keeps the last words, which would change the answer even if nothing else was read.
const KEPT_WORDS: usize = 8;
/// No prompt made here is too long to encode.
const ANY_WINDOW: usize = 1 << 31;

pub(super) struct Prompt {
    words: Vec<String>,
    pub text: String,
    pub tokens: usize,
}

pub(super) struct Writer<'a> {
    text: &'a Text,
    /// Each is a space and some letters, and is one token wherever it stands.
    words: Vec<String>,
    marker: String,
    /// Keyed afresh in each run, so that no cache knows these prompts.
    random: RandomState,
    draws: AtomicU64,
}

impl<'a> Writer<'a> {
    pub fn new(text: &'a Text) -> Result<Self> {
        let is_word = |word: &&str| {
            let letters = word.strip_prefix(' ').unwrap_or_default();
            let count =
                |times| text.encode_bare(&word.repeat(times), ANY_WINDOW).ok().map(|ids| ids.len());
            !letters.is_empty()
                && letters.bytes().all(|letter| letter.is_ascii_lowercase())
                && count(3) == count(1).map(|once| once + 2)
        };
        let spellings =
            (0..SEARCHED_TOKENS).filter_map(|id| str::from_utf8(text.tokenizer.bytes(id)).ok());
        let words: Vec<_> = spellings.filter(is_word).take(512).map(String::from).collect();
        ensure!(words.len() >= 8, "the tokenizer has too few whole words to make prompts of");
        let (random, draws) = Default::default();
        let writer = Self { text, words, marker: String::new(), random, draws };
        Ok(Self { marker: writer.word(MARKER_LETTERS), ..writer })
    }

    /// Random consonants, which no model writes by chance.
    pub fn word(&self, letters: usize) -> String {
        (0..letters).map(|_| char::from(*self.pick(b"bcdfghjklmnpqrstvwxz"))).collect()
    }

    pub fn plain(&self, tokens: usize) -> Result<Prompt> {
        self.fit(Vec::new(), tokens)
    }

    /// Mostly the marker, over and over: a model that could see it would repeat it.
    pub fn marked(&self, tokens: usize) -> Result<Prompt> {
        let phrase = || format!("{} {}", self.pick(&self.words), self.marker);
        let each = self.text.encode_prompt(&phrase(), ANY_WINDOW)?.len();
        self.fit((0..tokens / (each + 1)).map(|_| phrase()).collect(), tokens)
    }

    pub fn is_marked(&self, text: &str) -> bool {
        (0..=MARKER_LETTERS - TELLING_LETTERS)
            .any(|at| text.contains(&self.marker[at..][..TELLING_LETTERS]))
    }

    /// The same prompt, with other words in one of its equal parts.
    pub fn vary(&self, prompt: &Prompt, part: usize, parts: usize) -> Result<Prompt> {
        let mut words = prompt.words.clone();
        let length = words.len().saturating_sub(KEPT_WORDS);
        for word in &mut words[length * part / parts..length * (part + 1) / parts] {
            *word = self.pick(&self.words).clone();
        }
        self.fit(words, prompt.tokens)
    }

    /// Adds or removes words at the start until the tokenizer counts exactly `tokens`.
    fn fit(&self, mut words: Vec<String>, tokens: usize) -> Result<Prompt> {
        for _ in 0..16 {
            let text = words.concat();
            let counted = if words.is_empty() {
                0
            } else {
                self.text.encode_prompt(&text, ANY_WINDOW)?.len()
            };
            if counted == tokens {
                return Ok(Prompt { words, text, tokens });
            }
            let removed = ..counted.saturating_sub(tokens).min(words.len());
            words.splice(removed, (counted..tokens).map(|_| self.pick(&self.words).clone()));
        }
        bail!("no text of exactly {tokens} tokens could be made with this tokenizer")
    }

    fn pick<'b, T>(&self, choices: &'b [T]) -> &'b T {
        let draw = self.random.hash_one(self.draws.fetch_add(1, Ordering::Relaxed));
        &choices[draw as usize % choices.len()]
    }
}
