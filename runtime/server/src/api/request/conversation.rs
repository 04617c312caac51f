//! A chat request's conversation: its messages, its tools and the form that its reply must take.

use std::sync::Arc;

use plimsoll_text::{Calls, Chat, Message, ReplyParser, Role, Shape, Tool};
use serde_json::{Map, Value};

use super::held::json_bytes;
use super::tools::{self, Offer};
use super::{Dialect, Fields, Job, Model, Options, Prompt, messages};
use crate::api::error::ApiError;

pub(in crate::api) struct Conversation {
    chat: Chat,
    offer: Option<Offer>,
    schema: Option<Value>,
}

impl Conversation {
    pub fn read(fields: &mut Fields, model: &Model) -> Result<Conversation, ApiError> {
        Conversation::around(messages::read(fields, model.window)?, fields, model)
    }

    /// A conversation of one user's message.
    pub(super) fn of_prompt(
        prompt: &str,
        fields: &mut Fields,
        model: &Model,
    ) -> Result<Conversation, ApiError> {
        Conversation::around(vec![Message::new(Role::User, prompt)], fields, model)
    }

    fn around(
        messages: Vec<Message>,
        fields: &mut Fields,
        model: &Model,
    ) -> Result<Conversation, ApiError> {
        let (tools, offer) = tools::read(fields)?;
        let chat = Chat {
            messages,
            tools,
            variables: variables(fields, model)?,
            omit_generation_prompt: !fields.take("add_generation_prompt")?.unwrap_or(true),
        };
        Ok(Conversation { chat, offer, schema: tools::response_schema(fields)? })
    }

    pub(super) fn is_structured(&self) -> bool {
        self.schema.is_some()
    }

    /// `input` is the field that errors name.
    pub fn encode(&self, model: &Model, input: &str) -> Result<Prompt, ApiError> {
        let ids = model.text.encode_chat(&self.chat, model.window);
        ids.map(Prompt::of_ids).map_err(|error| ApiError::of_text(error, input))
    }

    pub(super) fn into_job(
        self,
        dialect: Dialect,
        name: String,
        options: Options,
        input: &'static str,
        model: &Model,
    ) -> Result<Job, ApiError> {
        let prompt = self.encode(model, input)?;
        let thinking = model.text.thinking_after(&prompt.ids);
        let mut job = Job::plain(dialect, name, vec![prompt], options);
        (job.input, job.continues, job.parser) = (input, false, ReplyParser::new(thinking));

        let callable: Arc<[Tool]> = match &self.offer {
            Some(offer) => self.chat.tools.into_iter().filter(|tool| offer.allows(tool)).collect(),
            None => Arc::default(),
        };
        let calls = self.offer.map(|Offer { required, parallel, .. }| Calls {
            tools: &callable,
            required,
            parallel,
        });
        if let Some(Calls { parallel, .. }) = calls {
            job.parser =
                job.parser.with_tools(model.text.tool_format(), callable.clone(), parallel);
            job.single_call = !parallel;
            job.tool_bytes = callable.iter().map(|tool| json_bytes(&tool.definition)).sum();
        }

        let enforced = |tool: &&Tool| calls.is_some_and(|calls| calls.required) || tool.is_strict();
        let enforced: Vec<&Value> =
            callable.iter().filter(enforced).map(Tool::parameters).collect();
        if self.schema.is_some() || !enforced.is_empty() {
            if !enforced.is_empty() {
                job.schemas = "tools";
            }
            tools::check_size(enforced.into_iter().chain(&self.schema), job.schemas)?;
            job.constrain(&Shape { thinking, answer: self.schema.as_ref(), calls }, model)?;
        }
        job.checked(model.window)
    }
}

fn variables(fields: &mut Fields, model: &Model) -> Result<Map<String, Value>, ApiError> {
    let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let reads = |variable| model.text.template_mentions(variable);
    match fields.take::<String>("reasoning_effort")?.as_deref() {
        None => {}
        Some("none") if reads("enable_thinking") => {
            variables.entry("enable_thinking").or_insert(false.into());
        }
        Some(effort) if reads("reasoning_effort") => {
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        Some("none") if !model.text.reasons() => {}
        Some(_) => {
            return Err(fields.invalid("reasoning_effort", "cannot be set so for this model"));
        }
    }
    Ok(variables)
}
