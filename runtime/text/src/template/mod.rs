//! Chat templates, rendered as transformers renders them.

mod context;
mod effort;
mod json;
mod repeats;
mod single_calls;
mod time;
mod tool_prompt;

use std::borrow::Cow;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex::Regex;
use serde_json::json;

use crate::redact::Redactor;
use crate::seal::{self, Controls};
use crate::{Chat, Message, PastCall, Role, TextError, Tokenizer, Tool, ToolFormat};
use context::Context;
pub use effort::EFFORTS;

const NAME: &str = "chat_template";
const TRIAL_TOOL: &str = "a_tool_on_trial";

/// Marks where the last message ends. The space shows whether the template trims it.
const OPEN_END: &str = "\u{fdd4} ";

/// One unit of fuel pays for an instruction or 64 bytes. Real templates use under a tenth of this.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_PER_VALUE: u64 = 1_000;
const FUEL_PER_BYTE: u64 = 4;

/// A compiled template, and what its source says about the model's formats.
pub(crate) struct Template {
    environment: Environment<'static>,
    /// `None` if it has no place for calls, or asks for a format that cannot be parsed.
    pub tools: Option<ToolFormat>,
    /// Whether it tells the model of its tools, and asks for a format that can be parsed.
    pub offers_tools: bool,
    pub source: String,
    knows_developer: bool,
    takes_system: bool,
    takes_parallel_calls: bool,
    /// The roles that it does not let speak twice running.
    alternating: Vec<Role>,
    efforts: [bool; EFFORTS.len()],
}

impl Template {
    pub fn compile(
        source: &str,
        special: &[(&'static str, String)],
        tokenizer: &Tokenizer,
    ) -> Result<Template, String> {
        let controls = tokenizer.controls();
        let mut environment = environment().map_err(|error| error.to_string())?;
        for (name, marker) in special {
            environment.add_global(*name, seal::template(marker, controls));
        }
        let sealed = seal::template(&as_jinja_reads(source), controls);
        environment.add_template_owned(NAME, sealed).map_err(|error| error.to_string())?;
        let mut template = Template {
            takes_system: true,
            takes_parallel_calls: true,
            alternating: Vec::new(),
            efforts: Default::default(),
            environment,
            tools: ToolFormat::of_template(source),
            offers_tools: true,
            source: source.into(),
            knows_developer: false,
        };
        template.offers_tools = template.tools.is_some()
            || (ToolFormat::is_tagged_json(source) && template.shows_tools());
        template.knows_developer = template.quotes("developer");
        template.takes_system = template.try_out(&[Role::System, Role::User]).is_some();
        template.takes_parallel_calls = template.renders_two_calls();
        let refused = repeats::TRIALS.iter().filter(|(_, roles)| template.try_out(roles).is_none());
        template.alternating = refused.map(|(role, _)| *role).collect();
        template.efforts = template.find_efforts();
        template.check_seals(controls)?;
        Ok(template)
    }

    fn try_out(&self, roles: &[Role]) -> Option<String> {
        let messages = roles.iter().map(|&role| Message::new(role, "Hi")).collect();
        self.try_chat(Chat { messages, ..Chat::default() })
    }

    /// A template for tools may fail without any.
    fn try_chat(&self, chat: Chat) -> Option<String> {
        let render = |chat: &Chat| self.render(chat, &Redactor::default()).ok();
        render(&chat).or_else(|| self.offers_tools.then(|| render(&with_a_tool(chat)))?)
    }

    fn shows_tools(&self) -> bool {
        let prompt = self.render(&with_a_tool(Chat::user("Hi")), &Redactor::default());
        prompt.is_ok_and(|prompt| prompt.contains(TRIAL_TOOL))
    }

    fn renders_two_calls(&self) -> bool {
        let call = PastCall { id: None, name: "f".into(), arguments: json!({}) };
        let mut chat = Chat::user("Hi");
        chat.messages.push(Message { calls: vec![call; 2], ..Message::new(Role::Assistant, "") });
        self.try_chat(chat).is_some()
    }

    /// A marker that the template assembles would silently be encoded as text. Say so at start-up.
    fn check_seals(&self, controls: &Controls) -> Result<(), String> {
        let rendered = self.try_out(&[Role::User, Role::Assistant, Role::User]).unwrap_or_default();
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
        let mut context = Context::new(redactor, self.knows_developer);
        let (tools, unoffered): (&[_], &[_]) =
            if self.offers_tools { (&chat.tools, &[]) } else { (&[], &chat.tools) };
        let messages: Cow<[Message]> = match self.tools {
            None if tool_prompt::is_needed(chat) => {
                tool_prompt::messages(chat, unoffered, redactor, self.takes_system).into()
            }
            _ => Cow::from(&chat.messages),
        };
        let mut messages = repeats::joined(messages, &self.alternating);
        if !self.takes_parallel_calls {
            messages = single_calls::messages(&messages).into();
        }
        let variables = context.variables(chat, &messages, tools)?;
        let mut environment = self.environment.clone();
        let fuel = BASE_FUEL + FUEL_PER_VALUE * context.values + FUEL_PER_BYTE * context.bytes;
        environment.set_fuel(Some(fuel));
        let rendered = environment.get_template(NAME).and_then(|it| it.render(variables));
        rendered.map_err(|error| TextError::Template(seal::unescape(&error.to_string()).into()))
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

fn with_a_tool(chat: Chat) -> Chat {
    let parameters = json!({"type": "object", "properties": {}});
    let function = json!({"name": TRIAL_TOOL, "description": "", "parameters": parameters});
    let definition = json!({"type": "function", "function": function});
    Chat { tools: vec![Tool { name: TRIAL_TOOL.into(), definition }], ..chat }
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
