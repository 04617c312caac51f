//! Constrained replies, with llguidance.
//!
//! Writing a [`Source`] takes work in proportion to the request. Compiling it and computing masks do
//! not: llguidance looks at its limits only between steps, and one step can take any time, memory
//! and stack. So both need only a [`Lexicon`], and a server runs them where it can stop them.

mod arguments;
mod gbnf;
mod language;
mod lark;
mod limits;
mod pattern;
mod reply;
mod schema;
mod survey;
mod values;
mod width;

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use crate::vocabulary::Kind;
use crate::{Text, Thinking, Tool};
pub use language::Language;
use limits::reason;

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

/// A [`Shape`], written out for one model. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Source {
    pub lark: String,
    /// The JSON text of each schema in it that came from the request.
    pub schemas: Vec<String>,
}

impl Source {
    pub(crate) fn new(text: &Text, shape: &Shape) -> Result<Source, String> {
        reply::source(text, shape, None)
    }
}

/// A model's tokens, as grammars read them.
pub struct Lexicon {
    /// The bytes of each token.
    pub words: Vec<Vec<u8>>,
    pub eos: Vec<u32>,
}

impl Lexicon {
    pub(crate) fn new(text: &Text, vocab: u32) -> Lexicon {
        let eos: Vec<u32> = text.defaults.eos.iter().copied().filter(|&id| id < vocab).collect();
        let vocabulary = &text.tokenizer.vocabulary;
        // A marked token matches only where a grammar names it, so never inside a JSON string.
        let word = |id| match vocabulary.bytes(id) {
            bytes if vocabulary.kind(id) != Kind::Text || eos.contains(&id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.to_vec(),
        };
        Lexicon { words: (0..vocab).map(word).collect(), eos }
    }
}

/// A compiled grammar, at some point in one reply. A clone continues on its own, but shares the
/// lexer's cache, and with it the limits on the lexer's work.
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

/// Compiles grammars over one [`Lexicon`], whose index it holds.
pub struct Compiler(ParserFactory);

impl Compiler {
    /// What the deepest allowed schema needs, with room to spare. Untouched stack costs nothing.
    pub const STACK_BYTES: usize = schema::MAX_LEVELS * (24 << 10);

    pub fn new(Lexicon { words, eos }: &Lexicon) -> Result<Compiler, String> {
        let first_eos = *eos.first().ok_or("this model has no end-of-sequence token")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_eos), words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(eos)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(reason)?;
        *factory.quiet().limits_mut() = limits::of_parser();
        Ok(Compiler(factory))
    }

    /// Needs a stack of [`Compiler::STACK_BYTES`]. A refusal depends on the source alone.
    pub fn compile(&self, source: &Source) -> Result<Grammar, String> {
        let schemas = source.schemas.iter().map(|schema| serde_json::from_str(schema));
        schema::check(&schemas.collect::<Result<Vec<_>, _>>().map_err(reason)?)?;
        let lark = TopLevelGrammar::from_lark(source.lark.clone());
        let parser = self.0.create_parser(lark).map_err(reason)?;
        width::check(parser.parser.grammar())?;
        if source.schemas.iter().any(|schema| survey::is_needed(schema)) {
            survey::check(parser.parser.grammar().lexer_spec())?;
        }
        let mut matcher = Matcher::new(Ok(parser));
        // It finds a grammar that allows nothing, and builds much of the lexer.
        matcher.compute_mask().map_err(reason)?;
        Ok(Grammar(matcher))
    }
}

/// Compiles in this process, with a compiler that is made when it is first needed.
#[derive(Default)]
pub(crate) struct Local(OnceLock<Result<Compiler, String>>);

impl Local {
    pub fn compile(&self, text: &Text, shape: &Shape, vocab: u32) -> Result<Grammar, String> {
        let compile = || {
            let compiler = self.0.get_or_init(|| Compiler::new(&Lexicon::new(text, vocab)));
            compiler.as_ref()?.compile(&Source::new(text, shape)?)
        };
        std::thread::scope(|scope| {
            // An overflow here would end the program, so there is more to spare.
            let thread = std::thread::Builder::new().stack_size(3 * Compiler::STACK_BYTES);
            let thread = thread.name("grammar".into()).spawn_scoped(scope, compile);
            let outcome = thread.map_err(reason)?.join();
            outcome.unwrap_or_else(|_| Err("it could not be compiled".into()))
        })
    }
}

#[cfg(test)]
mod tests;
