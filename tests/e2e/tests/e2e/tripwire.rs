//! `watch`, on replies that a grammar dictates. `faults` has one that leaks.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::harness::Fixture;
use crate::operator::*;

fn dictated(prompt: Value, reply: &str) -> Value {
    json!({"prompt": prompt, "guided_choice": [reply], "max_tokens": 99, "temperature": 0, "logprobs": 1})
}

#[test]
fn an_identifier_that_the_prompt_lacks_is_counted_by_kind_and_the_reply_is_unchanged() {
    let dir = Folder::new();
    let audit = dir.path("log/audit");
    let server = Fixture::cpu("llama_tight").serve(&["--audit-log", &audit]);
    let unwatched = Fixture::cpu("llama").serve(&[]);
    let (address, both) = ("zqx@example.com", "zqx@example.com, (415) 555-0100");
    for (prompt, reply, kinds) in [
        (json!("Write to Zqx@example.com."), address, json!(null)),
        (json!("Write to me."), both, json!(["email", "phone"])),
        (json!(address), both, json!(["phone"])),
        (json!([address, "Write to me."]), address, json!(["email"])),
    ] {
        let body = dictated(prompt, reply);
        let choice = server.client.complete(&body);
        assert!(choice["text"] == reply && choice == unwatched.client.complete(&body), "{choice}");
        assert_eq!(request_records(&audit).pop().unwrap()["tripped"], kinds, "{body}");
    }
    let trips = |kind| metric(&server, "plimsoll_tripwire_total", kind);
    assert_eq!(["email", "phone", "api_key"].map(trips), [2.0, 2.0, 0.0]);

    // A client that has read an address and left was still sent it.
    let endless = json!({"prompt": "a", "guided_regex": r"zqx@example\.com ;[ a]*", "stream": true,
        "max_tokens": 1_000, "n": 4, "logit_bias": {"64": 100}, "temperature": 0});
    let mut lines = BufReader::new(raw(&server, request("any", endless))).lines();
    assert!(lines.any(|line| line.unwrap().contains(';')));
    drop(lines);
    eventually("it was counted", || trips("email") == 3.0);
    for written in [server.log(), std::fs::read_to_string(audit).unwrap()] {
        assert!(written.contains("phone") && !written.contains("zqx"), "{written}");
    }
}
