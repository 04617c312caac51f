//! A conversation in any dialect: its messages, its tools and the form that its reply must take.

use std::sync::Arc;

use plimsoll_text::{Calls, Chat, Message, Shape, Source, Thinking, Tool};
use serde_json::{Map, json};

use super::held::json_bytes;
use super::reasoning::Switch;
use super::{Answer, Fields, Job, Model, Options, Prompt, Reasoning, Tools, answer, messages};
use crate::api::error::ApiError;

/// What a dialect has read from its own fields.
pub(in crate::api) struct Said {
    /// The field that held the messages.
    pub input: &'static str,
    pub messages: Vec<Message>,
    pub tools: Tools,
    pub answer: Option<Answer>,
    pub reasoning: Reasoning,
    /// The reply continues the last message, unless the request says otherwise.
    pub is_open: bool,
}

pub(in crate::api) struct Conversation {
    input: &'static str,
    chat: Chat,
    offer: Option<super::Offer>,
    answer: Option<Answer>,
    switch: Switch,
    is_open: bool,
}

impl Conversation {
    /// From the fields of OpenAI's chat.
    pub fn read(fields: &mut Fields, model: &Model) -> Result<Conversation, ApiError> {
        Conversation::around("messages", messages::read(fields, model.window)?, fields, model)
    }

    /// From the fields of OpenAI's chat, other than its messages.
    pub fn around(
        input: &'static str,
        messages: Vec<Message>,
        fields: &mut Fields,
        model: &Model,
    ) -> Result<Conversation, ApiError> {
        let (tools, mut reasoning) = (Tools::read(fields)?, Reasoning::default());
        reasoning.thinking(fields)?;
        reasoning.effort(fields, "reasoning_effort", model)?;
        let said = Said { input, messages, tools, answer: None, reasoning, is_open: false };
        Conversation::new(said, fields, model)
    }

    /// Also takes the extensions that every dialect has.
    pub fn new(said: Said, fields: &mut Fields, model: &Model) -> Result<Conversation, ApiError> {
        let Said { input, messages, tools, answer, reasoning, is_open } = said;
        if messages.is_empty() {
            return Err(fields.invalid(input, "must hold at least one message"));
        }
        let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
        let switch = reasoning.apply(&mut variables, model);
        let is_open = fields.take("continue_final_message")?.unwrap_or(is_open);
        let opens_turn = fields.take("add_generation_prompt")?.unwrap_or(!is_open);
        if is_open && opens_turn {
            let complaint = "cannot be true while the last message is continued";
            return Err(fields.invalid("add_generation_prompt", complaint));
        }
        let Tools { shown: tools, offer } = tools;
        let chat = Chat { messages, tools, variables, omit_generation_prompt: !opens_turn };
        Ok(Conversation {
            input,
            chat,
            offer,
            answer: Answer::read(fields, answer)?,
            switch,
            is_open,
        })
    }

    /// Whether its answer is JSON.
    pub fn is_structured(&self) -> bool {
        self.answer.as_ref().and_then(Answer::schema).is_some()
    }

    /// The prompt, and whether the reply to it starts with reasoning.
    pub fn encode(&self, model: &Model) -> Result<(Prompt, Thinking), ApiError> {
        let (text, refused) = (model.text, |error| ApiError::of_text(error, self.input));
        if let Some(last) = self.chat.messages.last().filter(|_| self.is_open) {
            let ids = text.encode_open_chat(&self.chat, model.window).map_err(refused)?;
            let thinking = match &*last.content {
                "" => text.thinking_after(&ids),
                begun => text.thinking_within(begun),
            };
            return Ok((Prompt::of_ids(ids), thinking));
        }
        let mut ids = text.encode_chat(&self.chat, model.window).map_err(refused)?;
        let mut thinking = text.thinking_after(&ids);
        // Where the template leaves room for reasoning whatever it is told, the prompt closes that.
        if let Switch::Off { insisted_by } = &self.switch
            && !self.chat.omit_generation_prompt
        {
            let skipped = text.skip_reasoning(&mut ids, self.offer.is_some()).map_err(refused)?;
            if let (None, Some(param)) = (skipped, insisted_by) {
                return Err(ApiError::invalid(param, "cannot turn this model's thinking off"));
            }
            thinking = skipped.unwrap_or(thinking);
        }
        Ok((Prompt::of_ids(ids), thinking))
    }

    pub fn into_job(self, name: String, options: Options, model: &Model) -> Result<Job, ApiError> {
        let (prompt, thinking) = self.encode(model)?;
        let mut job = Job::plain(name, self.input, vec![prompt], options);
        (job.continues, job.parser) = (self.is_open, model.text.parser(thinking));
        let shape = Shape { thinking, ..Shape::default() };
        let Some(offer) = self.offer else { return job.shaped(shape, self.answer.as_ref(), model) };

        let tools: Arc<[Tool]> =
            self.chat.tools.into_iter().filter(|it| offer.allows(it)).collect();
        job.parser = job.parser.with_tools(tools.clone(), offer.parallel);
        job.single_call = !offer.parallel;
        job.tool_bytes = tools.iter().map(|tool| json_bytes(&tool.definition)).sum();
        let calls = Calls { tools: &tools, required: offer.required, parallel: offer.parallel };
        let shape = Shape { calls: Some(calls), ..shape };
        if !(offer.required || offer.only.is_some() || tools.iter().any(Tool::is_strict)) {
            return job.shaped(shape, self.answer.as_ref(), model);
        }

        let source = |tools: &[Tool]| {
            with_calls(Calls { tools, ..calls }, thinking, self.answer.as_ref(), model)
        };
        job.schemas = "tools";
        job.grammars = if offer.required && !tools.iter().all(Tool::is_strict) {
            let loose = source(&tools.iter().map(loosened).collect::<Vec<_>>())?;
            source(&tools).into_iter().chain([loose]).collect()
        } else {
            vec![source(&tools)?]
        };
        job.checked(model)
    }
}

fn with_calls(
    calls: Calls,
    thinking: Thinking,
    answer: Option<&Answer>,
    model: &Model,
) -> Result<Source, ApiError> {
    let enforced = calls.tools.iter().filter(|tool| calls.required || tool.is_strict());
    let schemas = enforced.map(Tool::parameters).chain(answer.and_then(Answer::schema));
    answer::check_size(schemas.map(|schema| schema.to_string().len()).sum(), "tools")?;
    answer::source(Shape { thinking, answer: None, calls: Some(calls) }, answer, "tools", model)
}

/// A tool that is not strict is never refused for its schema: at worst it takes any object.
fn loosened(tool: &Tool) -> Tool {
    let open = || json!({"function": {"parameters": {"type": "object"}}});
    let definition = if tool.is_strict() { tool.definition.clone() } else { open() };
    Tool { name: tool.name.clone(), definition }
}
