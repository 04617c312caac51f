//! What a template needs of a conversation, and what it would refuse or silently drop.
//!
//! Nothing in a template's source says so, and each is found by rendering a trial at start-up.

use serde_json::json;

use super::Template;
use crate::redact::Redactor;
use crate::{Chat, Message, PastCall, Role, Tool};

const TOOL: &str = "a_tool_on_trial";
const CALLS: [&str; 2] = ["one_call_on_trial", "another_call_on_trial"];
const THOUGHT: &str = "a thought on trial";

/// Where a template looks for a message's reasoning.
#[derive(Clone, Copy)]
pub(super) enum ReasoningAt {
    Field(&'static str),
    /// The content is a list of parts, and it is the first.
    Part,
}

impl ReasoningAt {
    pub const USUAL: ReasoningAt = ReasoningAt::Field("reasoning_content");
    const ALL: [ReasoningAt; 4] =
        [Self::USUAL, Self::Field("thinking"), Self::Field("reasoning"), Self::Part];
}

/// The variables that turn reasoning on and off.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

/// For each role, a conversation in which it speaks twice running.
const REPEATS: [(Role, &[Role]); 3] = [
    (Role::System, &[Role::System, Role::System, Role::User]),
    (Role::User, &[Role::User, Role::User]),
    (Role::Assistant, &[Role::User, Role::Assistant, Role::Assistant, Role::User]),
];

/// The default is a template that takes everything as it is.
#[derive(Default)]
pub(super) struct Habits {
    /// It has no place for the tools, or for calls and their results.
    pub hides_tools: bool,
    pub hides_calls: bool,
    /// It fails on a tool without a description or parameters.
    pub needs_whole_tools: bool,
    /// A call's arguments must be JSON text, and not an object.
    pub needs_text_arguments: bool,
    /// It writes only the calls of a message whose content is `none`.
    pub needs_calls_alone: bool,
    pub needs_single_calls: bool,
    /// A message with calls may have reasoning or content, but not both.
    pub needs_one_text: bool,
    pub reasoning_at: Option<ReasoningAt>,
    pub knows_developer: bool,
    pub refuses_system: bool,
    /// It refuses or drops a system message that comes after another role's.
    pub needs_system_first: bool,
    /// The roles that it does not let speak twice running.
    pub alternating: Vec<Role>,
    pub switch: Option<&'static str>,
}

impl Template {
    /// Each trial runs under the habits found so far. `knows_format` is false if the calls that it
    /// would write or ask for could not be read.
    pub(super) fn find_habits(&mut self, knows_format: bool) {
        self.habits.hides_tools =
            !knows_format || !self.shows(&with_a_tool(Chat::user("Hi")), &[TOOL]);
        let bare = json!({"type": "function", "function": {"name": TOOL}});
        let tools = vec![Tool { name: TOOL.into(), definition: bare }];
        self.habits.needs_whole_tools = !self.shows(&Chat { tools, ..Chat::user("Hi") }, &[TOOL]);
        self.habits.hides_calls = !(knows_format && self.find_call_habits());
        self.find_role_habits();

        let switched = |name: &str, is_on: bool| {
            let variables = [(name.into(), is_on.into())].into_iter().collect();
            self.try_chat(&Chat { variables, ..Chat::user("Hi") })
        };
        let [usual, other] = SWITCHES;
        self.habits.switch = match self.source.contains(usual) {
            true => Some(usual),
            false => (switched(other, true) != switched(other, false)).then_some(other),
        };
    }

    /// False if no form of a call is shown.
    fn find_call_habits(&mut self) -> bool {
        let forms = [(false, false), (true, false), (false, true), (true, true)];
        let is_shown = forms.into_iter().any(|form| {
            (self.habits.needs_text_arguments, self.habits.needs_calls_alone) = form;
            self.shows(&with_calls(1, "", None), &CALLS[..1])
        });
        if !is_shown {
            (self.habits.needs_text_arguments, self.habits.needs_calls_alone) = forms[0];
            return false;
        }
        self.habits.needs_single_calls = !self.shows(&with_calls(2, "", None), &CALLS);
        self.habits.reasoning_at = ReasoningAt::ALL.into_iter().find(|&place| {
            self.habits.reasoning_at = Some(place);
            let prompt = self.try_chat(&with_calls(1, "", Some(THOUGHT))).unwrap_or_default();
            // In quotes, it is a list of parts that the template has printed as it is.
            prompt.split_once(THOUGHT).is_some_and(|(_, after)| !after.starts_with(['\'', '"']))
        });
        self.habits.needs_one_text = self.try_chat(&with_calls(1, "Hi", Some(THOUGHT))).is_none();
        true
    }

    fn find_role_habits(&mut self) {
        use Role::{Assistant, Developer, System, User};
        self.habits.refuses_system = self.try_roles(&[System, User]).is_none();
        let shows_system = self.shows_systems(&[System, User]);
        self.habits.knows_developer = self.quotes("developer");
        self.habits.knows_developer &= !shows_system || self.shows_systems(&[Developer, User]);
        let is_refused = |(role, roles): &&(Role, &[Role])| match role {
            System if shows_system => !self.shows_systems(roles),
            _ => self.try_roles(roles).is_none(),
        };
        self.habits.alternating = REPEATS.iter().filter(is_refused).map(|it| it.0).collect();
        self.habits.needs_system_first =
            shows_system && !self.shows_systems(&[System, User, Assistant, System, User]);
    }

    pub(super) fn try_roles(&self, roles: &[Role]) -> Option<String> {
        let message = |(place, &role)| Message::new(role, format!("Trial {place}"));
        let messages = roles.iter().enumerate().map(message).collect();
        self.try_chat(&Chat { messages, ..Chat::default() })
    }

    /// Whether all that the system or the developer says reaches the prompt.
    fn shows_systems(&self, roles: &[Role]) -> bool {
        let prompt = self.try_roles(roles).unwrap_or_default();
        let mut own = roles.iter().enumerate().filter(|(_, role)| role.instructs());
        own.all(|(place, _)| prompt.contains(&format!("Trial {place}")))
    }

    fn shows(&self, chat: &Chat, texts: &[&str]) -> bool {
        self.try_chat(chat).is_some_and(|prompt| texts.iter().all(|text| prompt.contains(text)))
    }

    /// A template for tools may fail without any.
    fn try_chat(&self, chat: &Chat) -> Option<String> {
        let render = |chat: &Chat| self.render(chat, &Redactor::default()).ok();
        let may_need_one = !self.habits.hides_tools && chat.tools.is_empty();
        render(chat).or_else(|| may_need_one.then(|| render(&with_a_tool(chat.clone())))?)
    }
}

fn with_a_tool(chat: Chat) -> Chat {
    let parameters = json!({"type": "object", "properties": {}});
    let function = json!({"name": TOOL, "description": "", "parameters": parameters});
    let definition = json!({"type": "function", "function": function});
    Chat { tools: vec![Tool { name: TOOL.into(), definition }], ..chat }
}

/// A turn with so many calls, and their results.
fn with_calls(count: usize, content: &str, reasoning: Option<&str>) -> Chat {
    let id = |number| Some(format!("trial{number:04}"));
    let call = |number: usize| PastCall {
        id: id(number),
        name: CALLS[number].into(),
        arguments: json!({"x": 1}),
    };
    let mut chat = Chat::user("Hi");
    chat.messages.push(Message {
        calls: (0..count).map(call).collect(),
        reasoning: reasoning.map(String::from),
        ..Message::new(Role::Assistant, content)
    });
    let result = |number| Message { call_id: id(number), ..Message::new(Role::Tool, "Done") };
    chat.messages.extend((0..count).map(result));
    chat
}
