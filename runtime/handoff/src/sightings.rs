//! Finds a tenant's tickets in a request's bytes, so that their pages are freed whatever it is
//! refused for, even if it is never parsed.

use std::collections::BTreeMap;
use std::sync::Arc;

use plimsoll_engine::HoldId;

use crate::Decode;
use crate::ticket::{TICKET_DIGITS, Ticket};

/// The valid tickets seen so far. Dropping this frees their pages.
pub struct Sightings {
    decode: Arc<Decode>,
    tenant: Arc<str>,
    /// The hex digits in which the bytes so far end, up to one more than a ticket has.
    digits: String,
    tickets: BTreeMap<HoldId, Ticket>,
}

impl Sightings {
    pub fn new(decode: Arc<Decode>, tenant: Arc<str>) -> Sightings {
        Sightings { decode, tenant, digits: String::new(), tickets: BTreeMap::new() }
    }

    /// Takes the request's next bytes.
    pub fn scan(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if !byte.is_ascii_hexdigit() {
                if self.digits.len() == TICKET_DIGITS
                    && let Ok(ticket) = self.decode.owned(&self.tenant, &self.digits)
                {
                    self.tickets.insert(ticket.hold, ticket);
                }
                self.digits.clear();
            } else if self.digits.len() <= TICKET_DIGITS {
                self.digits.push(byte.into());
            }
        }
    }

    /// The request has been admitted, so its [`Claims`](crate::Claims) answer for its tickets.
    pub fn forget(&mut self) {
        self.tickets.clear();
    }
}

impl Drop for Sightings {
    fn drop(&mut self) {
        self.tickets.values().for_each(|ticket| self.decode.client.release(ticket));
    }
}
