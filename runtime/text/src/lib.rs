//! Text in and out of a model: its tokenizer, chat template, reply formats and grammars.
//!
//! This crate knows neither HTTP nor the engine, and reads files only in [`Text::load`].

mod branches;
mod chat;
mod detokenize;
mod error;
mod files;
mod format;
mod grammar;
mod redact;
mod reply;
mod seal;
mod stop;
mod template;
mod thinking;
mod tokenizer;
mod tripwire;
mod vocabulary;

#[cfg(test)]
mod fixtures;

use std::path::Path;
use std::sync::Arc;

pub use chat::{Chat, Message, PastCall, Role, Tool};
pub use detokenize::Detokenizer;
pub use error::{LoadError, TextError};
pub use files::{Defaults, FILES};
pub use format::{Formats, ToolFormat};
pub use grammar::{Calls, Compiler, Grammar, Language, Lexicon, Shape, Source};
pub use reply::{Delta, ReplyParser, Thinking, ToolCall};
pub use stop::{StopScanner, Stops};
pub use template::EFFORTS;
pub use tokenizer::Tokenizer;
pub use tripwire::{Known, Tripwire, Wire};

use files::Files;
use format::{CallFormat, Pattern, ReasoningFormat};
use grammar::Local;
use redact::Redactor;
use reply::Syntax;
use template::Template;

/// What a deployment changes about its checkpoint's text handling.
#[derive(Clone, Debug, Default)]
pub struct Options<'a> {
    /// The source of a template to use in place of the checkpoint's.
    pub chat_template: Option<String>,
    /// What to mask in prompts: any of `email`, `phone` and `api_key`.
    pub redact: &'a [&'a str],
}

/// One model's text handling, shared by every request.
pub struct Text {
    pub tokenizer: Tokenizer,
    pub defaults: Defaults,
    template: Option<Template>,
    /// For conversations that offer tools, if the checkpoint has another template for those.
    tool_template: Option<Template>,
    calls: &'static CallFormat,
    reasoning: Option<&'static ReasoningFormat>,
    syntax: Arc<Syntax>,
    redactor: Redactor,
    compiler: Local,
}

impl Text {
    /// Loads a checkpoint folder's [`FILES`], of which only `tokenizer.json` is required.
    pub fn load(folder: &Path, options: &Options) -> Result<Text, LoadError> {
        Text::load_with(folder, options, Formats::default(), true)
    }

    /// [`Text::load`] with the formats that a spec names, and perhaps without the template for tools
    /// that has a file of its own.
    #[doc(hidden)]
    pub fn load_with(
        folder: &Path,
        options: &Options,
        formats: Formats,
        tool_file: bool,
    ) -> Result<Text, LoadError> {
        let files = Files::read(folder, tool_file)?;
        let given = options.chat_template.clone().map(|source| [Some(source), None]);
        let [source, for_tools] = given.unwrap_or_else(|| files.chat_templates());
        let sources: String = source.iter().chain(&for_tools).map(String::as_str).collect();
        let special = files.special_tokens();
        let named: Vec<&str> = special.iter().map(|(_, marker)| marker.as_str()).collect();
        let tokenizer = Tokenizer::parse(&files.tokenizer, &sources, &named)
            .map_err(|reason| LoadError::new(folder.join("tokenizer.json").display(), reason))?;
        let reasoning = formats.of_reasoning(&sources)?;
        let compile = |source: Option<String>, name| {
            let Some(source) = source else { return Ok(None) };
            let calls = formats.of_calls(&source)?;
            let template = Template::compile(&source, &special, &tokenizer, calls, reasoning);
            template.map(Some).map_err(|reason| LoadError::new(name, reason))
        };
        let template = compile(source, "the chat template")?;
        let tool_template = match compile(for_tools, "the chat template for tools") {
            own if template.is_none() => own?,
            Ok(own) => own.filter(Template::shows_tools),
            Err(error) => {
                tracing::warn!(%error, "conversations with tools take the default template");
                None
            }
        };
        let calls = match tool_template.as_ref().or(template.as_ref()) {
            Some(template) => template.format,
            None => formats.of_calls("")?.unwrap_or(CallFormat::DEFAULT),
        };
        let mut defaults = files.defaults(&tokenizer)?;
        defaults.eos = ends(defaults.eos, calls, reasoning, &tokenizer);
        Ok(Text {
            redactor: Redactor::new(options.redact)?,
            compiler: Local::default(),
            syntax: Syntax::new(calls, reasoning, &tokenizer).into(),
            defaults,
            tokenizer,
            template,
            tool_template,
            calls,
            reasoning,
        })
    }

    /// Encodes a raw prompt as transformers does: its markers are control tokens, and it gains the
    /// tokens that the tokenizer puts around every text.
    ///
    /// A prompt over `window` tokens is still encoded, so that admission can name its length,
    /// unless it is so far over that the work would be wasted.
    pub fn encode_prompt(&self, prompt: &str, window: usize) -> Result<Vec<u32>, TextError> {
        Ok(self.tokenizer.surround(self.encode_bare(prompt, window)?))
    }

    /// [`Text::encode_prompt`] without the surrounding tokens.
    pub fn encode_bare(&self, prompt: &str, window: usize) -> Result<Vec<u32>, TextError> {
        self.tokenizer.encode(&self.redactor.apply(prompt), window)
    }

    /// Renders and encodes a conversation. Only the template itself can write a control token.
    pub fn encode_chat(&self, chat: &Chat, window: usize) -> Result<Vec<u32>, TextError> {
        let template = self.template(!chat.tools.is_empty()).ok_or(TextError::NoTemplate)?;
        let rendered = template.render(chat, &self.redactor)?;
        self.tokenizer.encode_pieces(seal::pieces(&rendered, self.tokenizer.controls()), window)
    }

    /// [`Text::encode_chat`], but it stops inside the last message, so that a reply continues that.
    pub fn encode_open_chat(&self, chat: &Chat, window: usize) -> Result<Vec<u32>, TextError> {
        let template = self.template(!chat.tools.is_empty()).ok_or(TextError::NoTemplate)?;
        let rendered = template.render_open(chat, &self.redactor)?;
        self.tokenizer.encode_pieces(seal::pieces(&rendered, self.tokenizer.controls()), window)
    }

    /// The template's own word for a level of `reasoning_effort`, or for the nearest that it knows.
    /// `None` if it knows none.
    pub fn reasoning_effort<'a>(&self, asked: &'a str) -> Option<&'a str> {
        self.template.as_ref()?.effort(asked)
    }

    /// How this model writes tool calls.
    pub fn tool_format(&self) -> ToolFormat {
        ToolFormat(self.calls.name)
    }

    /// Whether the chat template's source holds this text, such as a variable's name.
    pub fn template_mentions(&self, text: &str) -> bool {
        self.template.iter().chain(&self.tool_template).any(|it| it.source.contains(text))
    }

    /// The parser of a reply to a conversation.
    #[doc(hidden)]
    pub fn parser(&self, thinking: Thinking) -> ReplyParser {
        ReplyParser::new(self.syntax.clone(), thinking)
    }

    /// What a [`Compiler`] needs to know of a model with `vocab` logits.
    pub fn lexicon(&self, vocab: u32) -> Lexicon {
        Lexicon::new(self, vocab)
    }

    /// What a [`Compiler`] needs to know of a request.
    pub fn source(&self, shape: &Shape) -> Result<Source, TextError> {
        Source::new(self, shape).map_err(TextError::Grammar)
    }

    /// Compiles a grammar over the model's `vocab` logits, in this process. The first call also
    /// indexes the vocabulary. Nothing here bounds time or memory, so the schema must be trusted.
    pub fn grammar(&self, shape: &Shape, vocab: u32) -> Result<Grammar, TextError> {
        self.compiler.compile(self, shape, vocab).map_err(TextError::Grammar)
    }

    fn template(&self, has_tools: bool) -> Option<&Template> {
        self.tool_template.as_ref().filter(|_| has_tools).or(self.template.as_ref())
    }
}

/// The tokens that end a reply: the checkpoint's and the formats' own, but not the one that only
/// ends its reasoning.
fn ends(
    mut listed: Vec<u32>,
    calls: &CallFormat,
    reasoning: Option<&ReasoningFormat>,
    tokenizer: &Tokenizer,
) -> Vec<u32> {
    let own = calls.ends.iter().chain(reasoning.iter().flat_map(|format| format.ends));
    listed.extend(own.filter_map(|marker| tokenizer.id(marker)));
    let close = reasoning.and_then(|format| tokenizer.id(Pattern::new(format.close).anchor()?));
    listed.retain(|&id| Some(id) != close);
    listed.sort_unstable();
    listed.dedup();
    listed
}
