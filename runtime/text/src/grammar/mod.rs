//! Constrained replies, with llguidance.

mod lark;
mod schema;

use std::sync::{Arc, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use crate::vocabulary::Kind;
use crate::{Text, Thinking, Tool};

/// The longest explanation of a refusal, in bytes. llguidance may quote a whole schema.
const MAX_REASON: usize = 400;

/// Several times what the deepest allowed schema needs, unoptimised. Untouched stack costs nothing.
const STACK_BYTES: usize = schema::MAX_LEVELS * (64 << 10);

/// What a reply must look like. Reasoning before it stays free.
#[derive(Clone, Copy, Default)]
pub struct Shape<'a> {
    pub thinking: Thinking,
    /// The JSON schema of an answer that is not a call; `None` allows any text.
    pub answer: Option<&'a Value>,
    pub calls: Option<Calls<'a>>,
}

/// The calls that a reply may make.
#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub tools: &'a [Tool],
    /// The reply must be a call.
    pub required: bool,
    /// It may make more than one.
    pub parallel: bool,
}

/// A compiled grammar, at some point in one reply. A clone continues on its own.
#[derive(Clone)]
pub struct Grammar(Matcher);

impl Grammar {
    /// Writes the tokens that may come next: bit `t % 32` of word `t / 32` for token `t`.
    pub fn mask(&mut self, mask: &mut [u32]) -> Result<(), String> {
        let allowed = self.0.compute_mask_or_eos().map_err(reason)?;
        mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
        Ok(())
    }

    /// Takes the next token, and says whether nothing more may follow.
    pub fn accept(&mut self, token: u32) -> Result<bool, String> {
        self.0.consume_token(token).map_err(reason)?;
        Ok(self.0.is_stopped())
    }
}

/// Holds the vocabulary's trie, which is built when a request first needs it.
#[derive(Default)]
pub(crate) struct Compiler(OnceLock<Result<ParserFactory, String>>);

impl Compiler {
    pub fn compile(&self, text: &Text, shape: &Shape, vocab: u32) -> Result<Grammar, String> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || self.compile_here(text, shape, vocab));
            thread
                .map_err(reason)?
                .join()
                .unwrap_or_else(|_| Err("it could not be compiled".into()))
        })
    }

    fn compile_here(&self, text: &Text, shape: &Shape, vocab: u32) -> Result<Grammar, String> {
        let factory = self.0.get_or_init(|| factory(text, vocab)).as_ref()?;
        let source = lark::source(shape, text.tool_format(), &text.tokenizer)?;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(source)).map_err(reason)?;
        let mut matcher = Matcher::new(Ok(parser));
        // Much of the lexer is built for the first mask: do that here, not on the engine's thread.
        matcher.compute_mask().map_err(reason)?;
        Ok(Grammar(matcher))
    }
}

fn factory(text: &Text, vocab: u32) -> Result<ParserFactory, String> {
    let eos: Vec<u32> = text.defaults.eos.iter().copied().filter(|&id| id < vocab).collect();
    let first_eos = *eos.first().ok_or("this model has no end-of-sequence token")?;
    let vocabulary = &text.tokenizer.vocabulary;
    // A marked token matches only where a grammar names it, so never inside a JSON string.
    let word = |id| match vocabulary.bytes(id) {
        bytes if vocabulary.kind(id) != Kind::Text || eos.contains(&id) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
        }
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        bytes => bytes.to_vec(),
    };
    let words: Vec<Vec<u8>> = (0..vocab).map(word).collect();
    let trie = TokTrie::from(&TokRxInfo::new(vocab, first_eos), &words).with_eos_tokens(&eos);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));

    let mut factory = ParserFactory::new_simple(&tokens).map_err(reason)?;
    // The defaults bound a mask to some 20 ms. A lexer state takes up to 2 kB.
    *factory.quiet().limits_mut() =
        ParserLimits { max_lexer_states: 50_000, verbose_errors: false, ..ParserLimits::default() };
    Ok(factory)
}

fn reason(error: impl ToString) -> String {
    let error = error.to_string();
    if error.starts_with("NoExtensionBias") {
        return "no text can satisfy it".into();
    }
    let error = error.split("<backtrace>").next().unwrap_or_default();
    let words =
        error.lines().take_while(|line| !line.contains(" | ")).flat_map(str::split_whitespace);
    let mut reason = words.collect::<Vec<_>>().join(" ");
    reason.truncate(reason.floor_char_boundary(MAX_REASON));
    reason
}

#[cfg(test)]
mod tests;
