//! Chat templates, rendered as transformers renders them.

mod context;
mod effort;
mod habits;
mod json;
mod past_calls;
mod roles;
mod time;
mod tool_prompt;

use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex::Regex;

use crate::format::{CallFormat, ReasoningFormat, Writer};
use crate::redact::Redactor;
use crate::seal::{self, Controls};
use crate::{Chat, Message, Role, TextError, Tokenizer};
use context::Context;
pub use effort::EFFORTS;
use habits::Habits;

const NAME: &str = "chat_template";

/// Marks where the last message ends. The space shows whether the template trims it.
const OPEN_END: &str = "\u{fdd4} ";

/// One unit of fuel pays for an instruction or 64 bytes. Real templates use under a tenth of this.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_PER_VALUE: u64 = 1_000;
const FUEL_PER_BYTE: u64 = 4;

/// A compiled template, and what it needs of a conversation.
pub(crate) struct Template {
    environment: Environment<'static>,
    controls: Arc<Controls>,
    pub source: String,
    /// How its model writes calls.
    pub format: &'static CallFormat,
    habits: Habits,
    efforts: [bool; EFFORTS.len()],
}

impl Template {
    /// Without a known format of `calls`, the template's own ways with tools are not used.
    pub fn compile(
        source: &str,
        special: &[(&'static str, String)],
        tokenizer: &Tokenizer,
        calls: Option<&'static CallFormat>,
        reasoning: Option<&ReasoningFormat>,
    ) -> Result<Template, String> {
        let controls = tokenizer.controls();
        let mut environment = environment().map_err(|error| error.to_string())?;
        for (name, marker) in special {
            environment.add_global(*name, seal::template(marker, controls));
        }
        let sealed = seal::template(&as_jinja_reads(source), controls);
        environment.add_template_owned(NAME, sealed).map_err(|error| error.to_string())?;
        let mut template = Template {
            environment,
            controls: controls.clone(),
            source: source.into(),
            format: calls.unwrap_or(CallFormat::DEFAULT),
            habits: Habits::default(),
            efforts: Default::default(),
        };
        template.find_habits(calls.is_some());
        template.efforts = template.find_efforts(reasoning.and_then(|format| format.efforts));
        template.check_seals(controls)?;
        Ok(template)
    }

    /// Whether it tells the model of its tools, and asks for a format that can be parsed.
    pub fn shows_tools(&self) -> bool {
        !self.habits.hides_tools
    }

    /// Its variable that turns reasoning on and off.
    pub fn switch(&self) -> Option<&'static str> {
        self.habits.switch
    }

    /// A marker that the template assembles would silently be encoded as text. Say so at start-up.
    fn check_seals(&self, controls: &Controls) -> Result<(), String> {
        let rendered =
            self.try_roles(&[Role::User, Role::Assistant, Role::User]).unwrap_or_default();
        let unsealed = |piece: seal::Piece| Some(controls.find(&piece.text)?.1.marker.clone());
        match seal::pieces(&rendered, controls).find_map(unsealed) {
            Some(marker) => Err(format!(
                "it assembles the marker {marker} from parts, so the marker cannot be told from a \
                 user's text; give --chat-template a copy that writes it whole"
            )),
            None => Ok(()),
        }
    }

    /// The prompt, with the template's own markers sealed.
    pub fn render(&self, chat: &Chat, redactor: &Redactor) -> Result<String, TextError> {
        let mut context = Context::new(redactor, &self.habits);
        let messages = chat.messages.iter().map(|message| context.cleaned(message)).collect();
        let messages = self.arranged(messages, chat, redactor);
        let tools = if self.habits.hides_tools { &[][..] } else { &chat.tools };
        let variables = context.variables(chat, messages, tools)?;
        let mut environment = self.environment.clone();
        let fuel = BASE_FUEL + FUEL_PER_VALUE * context.values + FUEL_PER_BYTE * context.bytes;
        environment.set_fuel(Some(fuel));
        let rendered = environment.get_template(NAME).and_then(|it| it.render(variables));
        rendered.map_err(|error| TextError::Template(seal::unescape(&error.to_string()).into()))
    }

    /// The same conversation, in a form that the template takes whole.
    fn arranged(
        &self,
        mut messages: Vec<Message>,
        chat: &Chat,
        redactor: &Redactor,
    ) -> Vec<Message> {
        let (habits, writer) =
            (&self.habits, Writer { format: self.format, controls: &self.controls });
        if habits.hides_calls {
            messages = tool_prompt::without_calls(messages, &writer, redactor);
        }
        if habits.hides_tools && !chat.tools.is_empty() {
            tool_prompt::offer(
                &mut messages,
                &chat.tools,
                &writer,
                redactor,
                !habits.refuses_system,
            );
        }
        if habits.needs_system_first {
            roles::without_late_system(&mut messages);
        }
        roles::join(&mut messages, &habits.alternating);
        past_calls::relabel(&mut messages, self.format.ids);
        if habits.needs_one_text {
            past_calls::with_one_text(&mut messages);
        }
        if habits.needs_calls_alone {
            messages = past_calls::alone(messages);
        }
        if habits.needs_single_calls { past_calls::singly(messages) } else { messages }
    }

    /// The prompt up to the end of the last message's text, as transformers cuts it.
    pub fn render_open(&self, chat: &Chat, redactor: &Redactor) -> Result<String, TextError> {
        let mut chat = Chat { omit_generation_prompt: true, ..chat.clone() };
        chat.messages.last_mut().into_iter().for_each(|last| last.content.push_str(OPEN_END));
        let mut rendered = self.render(&chat, redactor)?;
        let dropped = || TextError::Template("it leaves out the message to be continued".into());
        let end = rendered.rfind(OPEN_END.trim_end()).ok_or_else(dropped)?;
        let trims = !rendered[end..].starts_with(OPEN_END);
        rendered.truncate(if trims { rendered[..end].trim_end().len() } else { end });
        Ok(rendered)
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_debug(false);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", json::filter);
    // minijinja can loop over `none`, which is what `tools` usually is. Python cannot.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("strftime_now", time::strftime_now);
    environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    Ok(environment)
}

/// Jinja reads every line ending as `\n`, and transformers' `generation` block only marks text.
fn as_jinja_reads(source: &str) -> String {
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let block = Regex::new(r"(?-u)(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})");
    block.expect("a fixed pattern").replace_all(&source, "${1}with${2}").into_owned()
}

#[cfg(test)]
mod tests;
