//! Whose connections are whose, and clients that leave.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Fixture, Server};
use crate::operator::*;

fn serve(dir: &Folder, flags: &[&str]) -> Server {
    let keys = dir.replace("keys", "ann a\nbo b\ncy c\ndee d\n");
    let patient = ["--keys", &keys, "--header-timeout", "1h", "--idle-timeout", "1h"];
    Fixture::cpu("llama").serve(&[&patient, flags].concat())
}

fn small(key: &str) -> String {
    post("/tokenize", key, "", json!({"prompt": "a"}))
}

/// The status and the error's code, on a connection that stays open.
fn ask(stream: &mut TcpStream, key: &str) -> (u16, Value) {
    stream.write_all(small(key).as_bytes()).unwrap();
    let head = head(stream);
    (head[9..12].parse().unwrap(), body_after(&head, stream)["error"]["code"].take())
}

/// A request that has been let in, and whose body never comes.
fn occupy(server: &Server, key: &str) -> TcpStream {
    let whole = post("/tokenize", key, "expect: 100-continue\r\n", "?");
    let mut stream = raw(server, whole.trim_end_matches('?'));
    assert!(head(&mut stream).starts_with("HTTP/1.1 100"));
    stream
}

#[test]
fn a_tenant_has_half_of_the_connections_that_others_leave_and_only_while_it_uses_them() {
    let dir = Folder::new();
    let server = serve(&dir, &["--max-connections", "4"]);
    let mut gateway = raw(&server, "");
    let mut held = vec![occupy(&server, "a"), occupy(&server, "a")];
    assert_eq!(ask(&mut gateway, "a"), (429, json!("too_many_connections")));
    for key in ["b", "c", "b", "b"] {
        assert_eq!(ask(&mut gateway, key).0, 200);
    }
    eventually("it was idle", || metric(&server, "plimsoll_http_in_flight", "") == 2.0);
    held.extend([occupy(&server, "b"), occupy(&server, "c")]);
    assert_eq!(ask(&mut gateway, "d"), (503, json!("overloaded")));
    assert_eq!(server.client.get("/health").0, 200);
    held.clear();
    eventually("there was room", || ask(&mut gateway, "a").0 == 200);
}

#[test]
fn connections_with_no_key_push_out_only_each_other() {
    let unfinished = format!("GET /health HTTP/1.1\r\ncookie: {}", "a".repeat(30_000));
    // The first flood runs out of sockets, and the second out of memory.
    for (flag, sent, count) in
        [("--max-connections", "", 333), ("--request-memory", &*unfinished, 200)]
    {
        let dir = Folder::new();
        let server = serve(&dir, &[flag, "16"]);
        let (mut gateway, mut busy) = (raw(&server, ""), occupy(&server, "b"));
        assert_eq!(ask(&mut gateway, "a").0, 200);
        let mut flood: Vec<_> = (0..count).map(|_| raw(&server, sent)).collect();
        assert_eq!(rest(flood.remove(0)), "");
        // The newest has been read by the time that one behind it has an answer.
        eventually("the flood was in", || {
            rest(raw(&server, request("c", "?"))).starts_with("HTTP/1.1 400")
        });
        assert_eq!((server.client.get("/health").0, status(&server, "c")), (200, 200));
        assert_eq!(ask(&mut gateway, "c").0, 200);
        busy.write_all(b"?").unwrap();
        assert!(head(&mut busy).starts_with("HTTP/1.1 400"));
    }
}

#[test]
fn a_client_that_leaves_is_noticed_whatever_it_sent_last() {
    let dir = Folder::new();
    let server = serve(&dir, &[]);
    let long = json!({"prompt": "a", "n": 128, "max_tokens": 1_000, "ignore_eos": true});
    let whole = post("/v1/completions", "a", "", long);
    let pipelined = small("a").repeat(200);
    for (left, extra) in (1..).zip(["\r\n", &small("a"), &pipelined]) {
        let stream = raw(&server, whole.clone() + extra);
        eventually("it ran", || metric(&server, "vllm:num_requests_running", "") > 0.0);
        drop(stream);
        eventually("it ended", || {
            metric(&server, "plimsoll_requests_total", "") == f64::from(left)
        });
        assert_eq!(metric(&server, "plimsoll_requests_total", "cancelled"), f64::from(left));
        eventually("it stopped", || metric(&server, "vllm:num_requests_running", "") == 0.0);
    }
}

#[test]
fn a_head_may_have_exactly_64_kib() {
    let server = Fixture::cpu("llama").serve(&[]);
    let padded = |pad| format!("GET /live HTTP/1.1\r\npad: {}\r\n\r\n", "a".repeat(pad));
    let most = (64 << 10) - padded(0).len();
    for (pad, status) in [(most, "200"), (most + 1, "431"), (most + 9_999, "431")] {
        assert_eq!(&head(&mut raw(&server, padded(pad)))[9..12], status, "{pad}");
    }
}
