//! Earlier calls and their results, in the forms that some templates and models need.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use super::tool_prompt::append;
use crate::format::Ids;
use crate::{Message, Role};

/// Gives calls the ids that the model was trained on, and each result its call's. They follow from
/// the order alone, so a conversation that grows keeps its cached prefix.
pub(super) fn relabel(messages: &mut [Message], ids: Ids) {
    let mut unanswered: HashMap<Option<String>, VecDeque<String>> = HashMap::new();
    let mut count = 0;
    let mut label = |name: &str| {
        count += 1;
        match ids {
            Ids::Counted => format!("functions.{name}:{}", count - 1),
            Ids::Nine | Ids::Any => format!("call{:05}", count % 100_000),
        }
    };
    let fits = |id: &Option<String>| match (ids, id) {
        (Ids::Any, _) => true,
        (Ids::Nine, Some(id)) => id.len() == 9 && id.bytes().all(|it| it.is_ascii_alphanumeric()),
        _ => false,
    };
    for message in messages {
        if !message.calls.is_empty() {
            unanswered.clear();
        }
        for call in message.calls.iter_mut().filter(|call| !fits(&call.id)) {
            let own = label(&call.name);
            unanswered.entry(call.id.replace(own.clone())).or_default().push_back(own);
        }
        if message.role == Role::Tool && !fits(&message.call_id) {
            let own = unanswered.get_mut(&message.call_id).and_then(VecDeque::pop_front);
            // A result of no known call keeps its id, unless the template would refuse that.
            let stray = || if ids == Ids::Nine { Some(label("")) } else { message.call_id.clone() };
            message.call_id = own.or_else(stray);
        }
    }
}

/// What is said beside calls joins the reasoning that led to them.
pub(super) fn with_one_text(messages: &mut [Message]) {
    for message in messages.iter_mut().filter(|it| !it.calls.is_empty() && !it.content.is_empty()) {
        if let Some(reasoning) = &mut message.reasoning {
            append(reasoning, "\n\n", &take(&mut message.content));
        }
    }
}

/// What is said beside calls gets a message of its own, before them.
pub(super) fn alone(given: Vec<Message>) -> Vec<Message> {
    let mut messages = Vec::with_capacity(given.len());
    for mut message in given {
        if !message.calls.is_empty() && !message.content.is_empty() {
            messages.push(Message::new(message.role, take(&mut message.content)));
        }
        messages.push(message);
    }
    messages
}

/// Each call gets a message of its own, and its result comes straight after it.
pub(super) fn singly(given: Vec<Message>) -> Vec<Message> {
    let (mut messages, mut given) = (Vec::with_capacity(given.len()), given.into_iter().peekable());
    while let Some(mut message) = given.next() {
        if message.calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let calls = take(&mut message.calls);
        let results = std::iter::from_fn(|| given.next_if(|next| next.role == Role::Tool));
        let mut results: Vec<Message> = results.collect();
        let places: HashMap<_, _> =
            calls.iter().enumerate().map(|(place, call)| (&call.id, place)).collect();
        results.sort_by_key(|result| places.get(&result.call_id).copied().unwrap_or(usize::MAX));

        let (mut first, mut results) = (Some(message), results.into_iter().peekable());
        for call in calls {
            let answers = |result: &Message| result.call_id.is_none() || result.call_id == call.id;
            let result = results.next_if(answers);
            let turn = first.take().unwrap_or_else(|| Message::new(Role::Assistant, ""));
            messages.push(Message { calls: vec![call], ..turn });
            messages.extend(result);
        }
        messages.extend(results);
    }
    messages
}
