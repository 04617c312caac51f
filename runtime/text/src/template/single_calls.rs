//! Parallel calls, for a template that allows one call in a message.

use std::collections::HashMap;

use crate::{Message, Role};

/// Each call gets a message of its own, and its result comes straight after it.
pub(super) fn messages(given: &[Message]) -> Vec<Message> {
    let (mut messages, mut given) = (Vec::with_capacity(given.len()), given.iter().peekable());
    while let Some(message) = given.next() {
        if message.calls.len() < 2 {
            messages.push(message.clone());
            continue;
        }
        let results = std::iter::from_fn(|| given.next_if(|next| next.role == Role::Tool));
        let mut results: Vec<&Message> = results.collect();
        let places: HashMap<_, _> =
            message.calls.iter().enumerate().map(|(place, call)| (&call.id, place)).collect();
        results.sort_by_key(|result| places.get(&result.call_id).copied().unwrap_or(usize::MAX));

        let (mut first, mut results) = (Some(message), results.into_iter().peekable());
        for call in &message.calls {
            let blank = || Message::new(Role::Assistant, "");
            messages.push(Message {
                calls: vec![call.clone()],
                ..first.take().map_or_else(blank, Message::clone)
            });
            let answers = |result: &&Message| result.call_id.is_none() || result.call_id == call.id;
            messages.extend(results.next_if(answers).cloned());
        }
        messages.extend(results.cloned());
    }
    messages
}
