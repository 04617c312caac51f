//! Grammars in a real server: their statuses, their answers under load, and their processes.

use std::{fs, thread};

use serde_json::{Value, json};

use crate::harness::{Fixture, Server, noise};
use crate::logs::limited;
use crate::operator::*;

fn constrained(schema: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}});
    json!({"prompt": "a", "max_tokens": 24, "seed": 1, "response_format": format})
}

/// A string that fits each of these patterns, with a number for `N`.
fn all_of(pattern: &str, count: u32) -> Value {
    let numbered = |n: u32| json!({"pattern": pattern.replace('N', &n.to_string())});
    json!({"type": "string", "allOf": (10..10 + count).map(numbered).collect::<Value>()})
}

/// The status and the error's code.
fn outcome(server: &Server, body: &Value) -> (u16, Value) {
    let (status, mut reply) = server.client.post("/v1/completions", body);
    (status, reply["error"]["code"].take())
}

/// The process id and the status file of each running process whose parent this is.
fn children(parent: u32) -> Vec<(u32, String)> {
    let status = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        Some((id, fs::read_to_string(entry.path().join("status")).ok()?))
    };
    let all = fs::read_dir("/proc").unwrap().flatten().filter_map(status);
    all.filter(|(_, it)| it.contains(&format!("PPid:\t{parent}\n")) && !is_zombie(it)).collect()
}

fn is_zombie(status: &str) -> bool {
    status.contains("State:\tZ")
}

#[test]
fn a_pattern_that_explodes_some_way_in_is_refused_before_its_stream_starts() {
    let server = Fixture::cpu("llama").serve(&[]);
    let mut body = constrained(all_of("^[0-9]{20}(cc.*aN.*)?$", 14));
    body["stream"] = true.into();
    let (status, reply) = server.client.post("/v1/completions", &body);
    assert_eq!((status, &reply["error"]["param"]), (400, &json!("response_format")));
    assert!(reply["error"]["message"].as_str().unwrap().contains("over the limit of"), "{reply}");
    assert!(!server.log().contains("cc.*a"));
}

#[test]
fn the_servers_own_shortage_of_memory_is_never_the_schemas_fault() {
    let small = constrained(json!({"type": "object"}));
    let server = limited(libc::RLIMIT_DATA as _, 100 << 20, &[]);
    assert_eq!(outcome(&server, &constrained(all_of("aN", 40))).0, 503);
    assert_eq!(outcome(&server, &small).0, 200);

    // This leaves no room for the stack of any worker.
    let server = limited(libc::RLIMIT_DATA as _, 47 << 20, &[]);
    assert_eq!(outcome(&server, &small), (503, json!("overloaded")));
    assert_eq!(status(&server, "any"), 200);
}

#[test]
fn constrained_choices_keep_their_bits_beside_other_work() {
    let server = Fixture::cpu("llama").serve(&[]);
    let words = json!({"type": "string", "pattern": format!("^r{}1$", "[a-y]?".repeat(200))});
    let mut body = constrained(json!({"anyOf": [words, {"type": "array", "items": words}]}));
    (body["n"], body["logprobs"]) = (5.into(), 1.into());
    let ask = || {
        let (status, mut reply) = server.client.post("/v1/completions", &body);
        assert_eq!(status, 200, "{reply}");
        reply["choices"].take()
    };
    let alone = ask();
    assert_ne!(alone[0]["text"], alone[1]["text"]);
    thread::scope(|scope| {
        for seed in 0..3 {
            let client = &server.client;
            scope.spawn(move || client.answer(&noise(seed, 300), 100));
            scope.spawn(|| assert_eq!(ask(), alone));
        }
    });
}

#[test]
fn workers_share_the_sandbox_go_with_their_requests_and_never_outlive_the_server() {
    let server = Fixture::cpu("llama").serve(&[]);
    let [(first, _)] = children(server.child.id())[..] else { panic!("one child is expected") };
    let mut body = constrained(json!({"type": "string", "minLength": 1_000_000}));
    (body["max_tokens"], body["n"]) = (1_000.into(), 128.into());
    let begin = || {
        let client = raw(&server, request("any", &body));
        eventually("a worker ran", || !children(first).is_empty());
        client
    };

    let client = begin();
    let own = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let filters =
        |status: &str| status.lines().find(|it| it.starts_with("Seccomp_f")).map(String::from);
    assert_eq!(filters(&children(first)[0].1), filters(&own));
    drop(client);
    eventually("its workers went", || children(first).is_empty());

    let _client = begin();
    let workers = [first, children(first)[0].0];
    drop(server);
    for worker in workers {
        let status = || fs::read_to_string(format!("/proc/{worker}/status"));
        eventually("a worker ended", || status().map_or(true, |status| is_zombie(&status)));
    }
}

#[test]
fn a_server_whose_first_worker_is_killed_asks_to_be_restarted() {
    let server = Fixture::cpu("llama").serve(&[]);
    assert_eq!(outcome(&server, &constrained(json!({}))).0, 200);
    let first = children(server.child.id())[0].0;
    #[allow(unsafe_code)]
    // SAFETY: it takes two integers, and the process is our server's child.
    let sent = unsafe { libc::kill(first as i32, libc::SIGKILL) };
    assert_eq!(sent, 0);
    eventually("it noticed", || server.client.get("/live").0 == 503);
    assert!(server.client.get("/health").1.contains("grammars"));
}
