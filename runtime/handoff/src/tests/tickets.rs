use std::time::Duration;

use super::SECRET;
use crate::Error;
use crate::ticket::{Build, Subject, Ticket, TicketKeys};

const EXPIRY: Duration = Duration::from_millis(1_783);

fn ticket(address: &str) -> Ticket {
    Ticket {
        hold: 7 << 100,
        expires: EXPIRY,
        address: address.parse().unwrap(),
        build: Build::of("one"),
    }
}

fn verify(keys: &str, text: &str, subject: Subject) -> Result<Ticket, Error> {
    TicketKeys::parse(keys).unwrap().verify(text, &subject, Build::of("one"), Duration::ZERO)
}

fn is_owned(text: &str, tenant: &str) -> bool {
    let keys = TicketKeys::parse(SECRET).unwrap();
    keys.verify_owner(text, tenant, Build::of("one"), Duration::ZERO).is_ok()
}

fn signed(keys: &str, ticket: Ticket) -> String {
    TicketKeys::parse(keys).unwrap().sign(ticket, "a", &Subject::of("a", &[1, 2]))
}

#[test]
fn a_ticket_keeps_its_fields_for_either_kind_of_address() {
    for ticket in ["127.0.0.1:9001", "[::1]:1"].map(ticket) {
        assert_eq!(verify(SECRET, &signed(SECRET, ticket), Subject::of("a", &[1, 2])), Ok(ticket));
    }
}

#[test]
fn no_changed_digit_and_no_other_length_verifies() {
    let text = signed(SECRET, ticket("127.0.0.1:9001"));
    let changed = (0..text.len()).map(|at| {
        let other = if &text[at..=at] == "0" { "1" } else { "0" };
        format!("{}{other}{}", &text[..at], &text[at + 1..])
    });
    for forged in
        changed.chain([String::new(), text[2..].into(), format!("{text}00"), "é".repeat(123)])
    {
        // Prefill does not know the tenant's name, so it does not check the second MAC.
        let is_readable =
            forged.len() == text.len() && forged.starts_with(&text[..text.len() - 64]);
        assert_eq!(verify(SECRET, &forged, Subject::of("a", &[1, 2])).is_ok(), is_readable);
        assert!(!is_owned(&forged, "a"));
    }
    assert!(is_owned(&text, "a") && !is_owned(&text, "b"));
}

#[test]
fn a_ticket_is_for_one_tenant_one_prompt_one_build_and_a_limited_time() {
    let text = signed(SECRET, ticket("127.0.0.1:9001"));
    for (tenant, prompt) in
        [("b", &[1, 2][..]), ("a", &[1, 3]), ("a", &[1]), ("a\u{1}\0\0\0", &[2])]
    {
        assert_eq!(verify(SECRET, &text, Subject::of(tenant, prompt)), Err(Error::InvalidTicket));
    }
    let (keys, subject) = (TicketKeys::parse(SECRET).unwrap(), Subject::of("a", &[1, 2]));
    assert_eq!(
        keys.verify(&text, &subject, Build::of("two"), Duration::ZERO),
        Err(Error::OtherBuild)
    );
    assert_eq!(keys.verify(&text, &subject, Build::of("one"), EXPIRY), Err(Error::Expired));
}

#[test]
fn the_first_key_signs_and_every_key_verifies() {
    let (new, subject) = (SECRET.replace('0', "x"), Subject::of("a", &[1, 2]));
    let both = format!("\u{feff}# rotating\r\n{new}\r\n\r\n  {SECRET}");
    let ticket = ticket("127.0.0.1:9001");
    assert_eq!(verify(&both, &signed(SECRET, ticket), subject), Ok(ticket));
    assert_eq!(verify(&new, &signed(&both, ticket), subject), Ok(ticket));
    assert_eq!(verify(SECRET, &signed(&both, ticket), subject), Err(Error::InvalidTicket));
}

#[test]
fn a_weak_or_missing_key_is_refused_without_being_quoted() {
    let message = |text: &str| TicketKeys::parse(text).err().unwrap().to_string();
    assert_eq!(message("# a\nhunter2"), "the ticket key on line 2 is shorter than 32 characters");
    for comment in ["// the ticket keys of the production cluster", &"=".repeat(40)] {
        assert!(message(comment).ends_with("only `#` starts a comment"));
    }
    assert_eq!(message("# a\n"), "the ticket keys file holds no key");
}
