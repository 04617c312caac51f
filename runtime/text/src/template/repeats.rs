//! Neighbouring messages of one role, for a template that wants the roles to alternate.

use std::borrow::Cow;

use super::tool_prompt::append;
use crate::{Message, Role};

/// For each role, a conversation in which it speaks twice running.
pub(super) const TRIALS: [(Role, &[Role]); 3] = [
    (Role::System, &[Role::System, Role::System, Role::User]),
    (Role::User, &[Role::User, Role::User]),
    (Role::Assistant, &[Role::User, Role::Assistant, Role::Assistant, Role::User]),
];

/// Each run of messages whose role is among `roles` becomes one. The developer counts as the system.
pub(super) fn joined<'a>(given: Cow<'a, [Message]>, roles: &[Role]) -> Cow<'a, [Message]> {
    if roles.is_empty() {
        return given;
    }
    let role = |it: &Message| if it.role == Role::Developer { Role::System } else { it.role };
    let mut messages = given.into_owned();
    messages.dedup_by(|next, last| {
        let joins = role(next) == role(last) && roles.contains(&role(last));
        if joins {
            append(&mut last.content, "\n\n", &next.content);
            last.calls.append(&mut next.calls);
            if let Some(more) = &next.reasoning {
                append(last.reasoning.get_or_insert_default(), "\n\n", more);
            }
        }
        joins
    });
    messages.into()
}
