//! Messages in an order of roles that a template would refuse, or drop some of.

use super::tool_prompt::append;
use crate::{Message, Role};

/// The user says whatever the system or the developer says after the conversation has begun.
pub(super) fn without_late_system(messages: &mut [Message]) {
    let begun = messages.iter_mut().skip_while(|message| message.role.instructs());
    begun.filter(|message| message.role.instructs()).for_each(|message| message.role = Role::User);
}

/// Each run of messages whose role is among `roles` becomes one. The developer counts as the system.
pub(super) fn join(messages: &mut Vec<Message>, roles: &[Role]) {
    let role = |it: &Message| if it.role.instructs() { Role::System } else { it.role };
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
}
