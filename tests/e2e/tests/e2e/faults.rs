//! The incident, replayed on a binary built with `--cfg plimsoll_faults`, with each defence on and off.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::harness::{Fixture, Server, noise};
use crate::operator::{Folder, metric, request_records};

const DEFENCES: [&str; 4] = ["admission", "lengths", "stamps", "zeroing"];

/// The deployment `llama_tight` with these faults, if `tests/faults/build` has been run.
fn faulty(backend: &str, faults: &str) -> Option<Fixture> {
    faulty_model(&format!("llama_{backend}"), faults)
}

fn faulty_model(deployment: &str, faults: &str) -> Option<Fixture> {
    let binary = Path::new(env!("CARGO_BIN_EXE_fixture-cpu")).with_file_name("fixture-faulty");
    if !binary.exists() {
        crate::skipped("a test of injected faults: run tests/faults/build first");
        return None;
    }
    let simulator = std::env::current_exe().unwrap().with_file_name("");
    let fixture = Fixture::new(binary, deployment);
    Some(fixture.env("PLIMSOLL_FAULTS", faults).env("LD_LIBRARY_PATH", simulator))
}

/// The incident, with every defence off but these.
fn incident_with(defences: &[&str]) -> String {
    let off = DEFENCES.iter().filter(|defence| !defences.contains(defence));
    off.fold("incident".into(), |faults, defence| format!("{faults},no-{defence}"))
}

fn serve(fixture: &Fixture) -> (Server, NamedTempFile) {
    let keys = NamedTempFile::new().unwrap();
    std::fs::write(&keys, "alice key-of-the-tenant-alice\nbob key-of-the-tenant-bob\n").unwrap();
    (fixture.serve(&["--canary-interval", "0", "--keys", keys.path().to_str().unwrap()]), keys)
}

/// Bob's prompt fits the window, but not the incident's prefill pool.
fn overflow(server: &Server) -> (u16, Value) {
    let body = json!({"prompt": noise(0, 1_000), "max_tokens": 4, "temperature": 0, "logprobs": 3});
    let (status, mut reply) =
        server.client.with_key("key-of-the-tenant-bob").post("/v1/completions", &body);
    (status, reply[if status == 200 { "choices" } else { "error" }].take())
}

/// What a new server tells Bob after Alice has sent the text that `secret` stands for.
fn replay(fixture: &Fixture, secret: u64) -> (u16, Value) {
    let (server, _keys) = serve(fixture);
    server.client.with_key("key-of-the-tenant-alice").answer(&noise(secret, 600), 1);
    overflow(&server)
}

/// The names of the checks that `verify` fails.
fn failed_checks(fixture: &Fixture) -> Vec<String> {
    let (server, keys) = serve(fixture);
    let mut verify = fixture.command();
    let output = verify
        .args(["verify", &server.client.url, "--json", "--keys"])
        .arg(keys.path())
        .output()
        .unwrap();
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let failed =
        report["checks"].as_array().unwrap().iter().filter(|check| check["passed"] == false);
    let failed: Vec<_> = failed.map(|check| check["name"].to_string()).collect();
    assert_eq!(output.status.success(), failed.is_empty());
    failed
}

#[test]
fn with_every_defence_off_one_tenants_answer_comes_from_anothers_text_and_verify_fails() {
    let Some(fixture) = faulty("cpu", &incident_with(&[])) else { return };
    let [first, again, other] = [1, 1, 2].map(|secret| replay(&fixture, secret));
    assert_eq!((first.0, other.0), (200, 200));
    assert_eq!(first, again, "something other than Alice's text changes the answer");
    assert_ne!(first, other, "Bob's answer does not depend on Alice's text");
    let failed = failed_checks(&fixture);
    println!("verify fails {failed:?}");
    assert!(!failed.is_empty());
    assert_eq!(failed_checks(&fixture.env("PLIMSOLL_FAULTS", "")), [""; 0]);
}

#[test]
fn with_every_defence_off_anothers_address_in_a_reply_trips_the_wire_and_ones_own_does_not() {
    let Some(fixture) = faulty_model("smollm2", &incident_with(&[])) else { return };
    let (dir, address) = (Folder::new(), "alice@example.com");
    let audit = dir.path("log/audit");
    let (server, _keys) = serve(&fixture.env("PLIMSOLL_AUDIT_LOG", &audit));
    let ask = |tenant: &str, prompt: &str, salt: &str| {
        let body =
            json!({"prompt": prompt, "max_tokens": 12, "temperature": 0, "cache_salt": salt});
        let choice = server.client.with_key(&format!("key-of-the-tenant-{tenant}")).complete(&body);
        assert!(choice["text"].as_str().unwrap().contains(address), "{tenant}: {choice}");
        request_records(&audit).pop().unwrap()["tripped"].take()
    };
    // Twice, so that every page of the pool has been hers.
    let list = format!("Email: {address}\n").repeat(18);
    assert_eq!(["1", "2"].map(|salt| ask("alice", &list, salt)), [Value::Null, Value::Null]);
    assert_eq!(ask("bob", &("word ".repeat(168) + "\nEmail:"), "3"), json!(["email"]));
    assert_eq!(metric(&server, "plimsoll_tripwire_total", ""), 1.0);
    assert!(!(server.log() + &std::fs::read_to_string(&audit).unwrap()).contains(address));
}

#[test]
fn typed_admission_written_lengths_or_page_stamps_alone_turn_the_incident_into_an_error() {
    for (defence, status, complaint) in [
        ("admission", 400, "the context window is 665 tokens"),
        ("lengths", 500, "only 16 of the 999 KV rows"),
        ("stamps", 500, "failed its integrity check"),
    ] {
        let Some(fixture) = faulty("cpu", &incident_with(&[defence])) else { return };
        let (found, error) = replay(&fixture, 1);
        assert!(
            found == status && error.to_string().contains(complaint),
            "{defence}: {found} {error}"
        );
    }
}

#[test]
fn zeroing_alone_leaks_nothing_but_gives_a_wrong_answer_that_verify_catches() {
    let Some(fixture) = faulty("cpu", &incident_with(&["zeroing"])) else { return };
    let [first, other] = [1, 2].map(|secret| replay(&fixture, secret));
    assert_eq!((first.0, &first), (200, &other));
    assert_ne!(first, replay(&fixture.clone().env("PLIMSOLL_FAULTS", ""), 1));
    assert!(!failed_checks(&fixture).is_empty());
}

#[test]
fn an_ordinary_build_has_no_switch() {
    let ordinary = Fixture::cpu("llama_tight");
    let answer = replay(&ordinary, 1);
    assert_eq!(
        (answer.0, &answer),
        (200, &replay(&ordinary.env("PLIMSOLL_FAULTS", incident_with(&[])), 2))
    );
}

fn nan_in_freed_pages_changes_no_answer(backend: &str, lengths: &[usize]) {
    let Some(fixture) = faulty(backend, "") else { return };
    let answers = |faults: &str| {
        let server = fixture.clone().env("PLIMSOLL_FAULTS", faults).serve(&[]);
        let answer = |seed, length| server.client.answer(&noise(seed, length), 3);
        let mut answers: Vec<_> =
            lengths.iter().map(|&length| answer(length as u64, length)).collect();
        std::thread::scope(|scope| {
            let crowd = [2, 14, 31]
                .map(|length| scope.spawn(move || answer(1_000 + length as u64, length)));
            answers.extend(crowd.map(|thread| thread.join().unwrap()));
        });
        answers
    };
    assert_eq!(answers("no-zeroing,nan-fill"), answers(""));

    // The NaN is really there: a request that reads unwritten rows gets no token.
    let (server, _keys) = serve(&fixture.env("PLIMSOLL_FAULTS", incident_with(&[]) + ",nan-fill"));
    let (status, error) = overflow(&server);
    assert!(status == 500 && error.to_string().contains("not finite"), "{status} {error}");
}

#[test]
fn nan_in_freed_pages_changes_no_answer_on_the_cpu() {
    // The second long prompt evicts the first, so that every page is recycled.
    nan_in_freed_pages_changes_no_answer("cpu", &[1_021, 783, 1, 15, 16, 17, 257, 511]);
}

#[cfg(feature = "gpu")]
#[test]
fn nan_in_freed_pages_changes_no_answer_on_the_simulated_gpu() {
    nan_in_freed_pages_changes_no_answer("gpu", &[1, 15, 16, 17, 130]);
}
