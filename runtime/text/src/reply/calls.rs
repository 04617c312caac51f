//! Finds where tool calls start and end, in reasoning as in the answer.

use std::sync::Arc;

use serde_json::Value;

use super::json::Json;
use super::pairs::Pairs;
use super::reasoning::Splitter;
use super::relaxed::Relaxed;
use super::seeker::{Seeker, Unread};
use super::syntax::{BodySyntax, Syntax};
use super::{Delta, ToolCall, values};
use crate::Tool;
use crate::format::Fit;

/// What a character has done to a call's body. One that is no part of it has been put back.
#[derive(PartialEq, Eq)]
pub(super) enum Step {
    More,
    Whole,
    Broken,
}

#[derive(Clone)]
pub(super) struct Finder {
    tools: Arc<[Tool]>,
    parallel: bool,
    is_over: bool,
    has_called: bool,
    /// There has been no text since the last call.
    follows_call: bool,
    call: Option<Box<Call>>,
    seeker: Seeker,
    unread: Unread,
}

#[derive(Clone)]
struct Call {
    /// All of its text, for as long as it may be no call after all.
    withheld: Option<String>,
    /// Its name once that is known, and the arguments that have not been passed on.
    draft: ToolCall,
    /// The place of its tool, once its name has been looked up.
    tool: Option<Option<usize>>,
    body: Body,
}

#[derive(Clone)]
enum Body {
    Json(Json),
    Pairs(Pairs),
    Relaxed(Relaxed),
}

#[derive(Clone, Copy)]
enum Sought {
    Opening,
    Closing,
}

impl Finder {
    pub fn new(tools: Arc<[Tool]>, parallel: bool) -> Finder {
        Finder {
            tools,
            parallel,
            is_over: false,
            has_called: false,
            follows_call: false,
            call: None,
            seeker: Seeker::default(),
            unread: Unread::default(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// What is no call goes on to `rest`.
    pub fn push(&mut self, text: &str, syntax: &Syntax, rest: &mut Splitter, out: &mut Delta) {
        self.unread.put(text);
        while let Some(next) = self.unread.take() {
            match self.call.take() {
                _ if self.is_over => {}
                Some(call) => self.read(call, next, syntax, rest, out),
                None => self.seek(next, syntax, rest, out),
            }
        }
    }

    pub fn finish(&mut self, syntax: &Syntax, rest: &mut Splitter, out: &mut Delta) {
        if let Some(call) = self.call.take() {
            match call.withheld {
                Some(text) => rest.push(&text, syntax, out),
                None => out.arguments().push_str(&match call.body {
                    Body::Json(_) => String::new(),
                    Body::Pairs(pairs) => pairs.held(),
                    Body::Relaxed(relaxed) => relaxed.held(),
                }),
            }
        }
        let held = &self.seeker.held;
        let is_closing = || syntax.closings.iter().any(|closing| closing.fit(held) != Fit::No);
        let is_markup = (self.has_called && held.is_empty()) || (self.follows_call && is_closing());
        let text = self.seeker.take();
        if !is_markup {
            rest.push(&text, syntax, out);
        }
        self.is_over = true;
    }

    fn seek(&mut self, next: char, syntax: &Syntax, rest: &mut Splitter, out: &mut Delta) {
        let (closings, further): (&[_], &[_]) =
            if self.follows_call { (&syntax.closings, &syntax.further) } else { (&[], &[]) };
        let may_open = !syntax.is_bare || (next == '{' && rest.awaits_answer());
        let openings = further.iter().chain(syntax.openings.iter().filter(|_| may_open));
        let closings = closings.iter().map(|closing| (closing, Sought::Closing));
        let patterns = closings.chain(openings.map(|opening| (opening, Sought::Opening)));
        let mut text = String::new();
        let Some(found) = self.seeker.push(next, patterns, &mut self.unread, &mut text) else {
            self.follows_call &= text.is_empty();
            return rest.push(&text, syntax, out);
        };
        if let Sought::Opening = found.meaning {
            let body = match syntax.body {
                BodySyntax::Object => Body::Json(Json::of_call()),
                BodySyntax::Json => Body::Json(Json::of_arguments()),
                BodySyntax::Pairs(_) => Body::Pairs(Pairs::default()),
                BodySyntax::Relaxed(_) => Body::Relaxed(Relaxed::default()),
            };
            let draft = ToolCall { name: found.word, arguments: String::new() };
            self.call = Some(Call { withheld: Some(found.text), draft, tool: None, body }.into());
        }
    }

    fn read(
        &mut self,
        mut call: Box<Call>,
        next: char,
        syntax: &Syntax,
        rest: &mut Splitter,
        out: &mut Delta,
    ) {
        let unread_before = self.unread.count();
        let step = call.push(next, &self.tools, syntax, &mut self.unread);
        let is_known = call.tool(&self.tools).is_some();
        let Call { withheld, draft, .. } = &mut *call;
        // Without a marker, only the name tells a call from an answer in JSON.
        let is_call = (is_known && !draft.arguments.is_empty())
            || (step == Step::Whole && !syntax.is_bare && values::is_json(&draft.arguments));
        match withheld {
            None => out.arguments().push_str(&std::mem::take(&mut draft.arguments)),
            Some(_) if is_call => {
                rest.interrupt(out);
                out.calls.push(draft.clone());
                draft.arguments.clear();
                *withheld = None;
            }
            Some(text) => {
                text.push(next);
                (unread_before..self.unread.count()).for_each(|_| _ = text.pop());
            }
        }
        if step == Step::More {
            self.call = Some(call);
            return;
        }
        self.follows_call = call.withheld.is_none();
        self.has_called |= self.follows_call;
        self.is_over = self.has_called && !self.parallel;
        rest.push(&call.withheld.unwrap_or_default(), syntax, out);
    }
}

impl Call {
    fn tool<'a>(&mut self, tools: &'a [Tool]) -> Option<&'a Tool> {
        let name = Some(&self.draft.name).filter(|name| !name.is_empty())?;
        let find = || tools.iter().position(|tool| tool.name == *name);
        self.tool.get_or_insert_with(find).map(|place| &tools[place])
    }

    fn push(&mut self, next: char, tools: &[Tool], syntax: &Syntax, unread: &mut Unread) -> Step {
        let schema = self.tool(tools).map_or(&Value::Null, Tool::parameters);
        match (&mut self.body, &syntax.body) {
            (Body::Json(json), _) => json.push(next, unread, &mut self.draft),
            (Body::Pairs(pairs), BodySyntax::Pairs(syntax)) => {
                pairs.push(next, syntax, schema, unread, &mut self.draft.arguments)
            }
            (Body::Relaxed(relaxed), BodySyntax::Relaxed(syntax)) => {
                relaxed.push(next, syntax, unread, &mut self.draft.arguments)
            }
            (Body::Pairs(_) | Body::Relaxed(_), _) => Step::Broken,
        }
    }
}
