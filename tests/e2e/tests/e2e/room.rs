//! The memory that tenants can make a server hold.

use std::io::ErrorKind;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Fixture, Server, noise};
use crate::operator::*;

const MIB: f64 = 1_048_576.0;

/// A tenant has 8 MiB, and its new requests get 6 of them.
fn serve(dir: &Folder) -> Server {
    let keys = dir.replace("keys", "ann a running=1\nbo b\n");
    let flags = ["--keys", &keys, "--request-memory", "16", "--idle-timeout", "1h"];
    Fixture::cpu("llama").serve(&flags)
}

fn used(server: &Server) -> f64 {
    metric(server, "plimsoll_request_memory_used_bytes", "") / MIB
}

/// Lets `hold` make `ann` hold more until she is refused. Then `bo` must be served, and all must
/// return when she leaves.
fn fill(server: &Server, mut hold: impl FnMut() -> Result<TcpStream, Value>) {
    let mut held = Vec::new();
    let error = loop {
        match hold() {
            Ok(stream) => held.push(stream),
            Err(error) => break error,
        }
        assert!(used(server) < 8.2 && held.len() < 99, "{} hold {}", held.len(), used(server));
    };
    assert_eq!(error["error"]["code"], "rate_limit_exceeded", "{error}");
    assert!(error.to_string().contains("request memory") && !held.is_empty(), "{error}");
    assert_eq!((status(server, "b"), server.client.get("/health").0), (200, 200));
    drop(held);
    eventually("the memory returned", || used(server) < 0.2);
    assert_eq!(status(server, "a"), 200);
}

/// The connection with its reply unread, or the refusal.
fn unread(server: &Server, path: &str, body: &Value) -> Result<TcpStream, Value> {
    let mut stream = raw(server, post(path, "a", "", body));
    let head = head(&mut stream);
    if head.starts_with("HTTP/1.1 200") { Ok(stream) } else { Err(body_after(&head, &mut stream)) }
}

/// The token whose JSON text is longest.
fn longest_token(server: &Server) -> u32 {
    let bo = server.client.with_key("b");
    let text = |id: &u32| bo.post("/detokenize", &json!({"tokens": [id]})).1.to_string().len();
    (0..403).max_by_key(text).unwrap()
}

#[test]
fn the_plan_shows_the_total_that_the_server_keeps_to() {
    let fixture = Fixture::cpu("llama");
    let plan = fixture.command().args(["plan", "--json"]).output().unwrap().stdout;
    let worker = &serde_json::from_slice::<Value>(&plan).unwrap()["workers"][0];
    let total = metric(&fixture.serve(&[]), "plimsoll_request_memory_bytes", "");
    assert_eq!(worker["host"]["requests_bytes"].as_f64(), Some(total));
}

#[test]
fn unread_replies_stop_at_their_tenants_ceiling() {
    let dir = Folder::new();
    let server = serve(&dir);
    // More than the kernel's buffers take.
    let prompts = vec![vec![longest_token(&server); 1_024]; 2];
    let body = json!({"prompt": prompts, "n": 128, "max_tokens": 0, "echo": true, "return_token_ids": true});
    fill(&server, || unread(&server, "/v1/completions", &body));
}

#[test]
fn queued_requests_stop_at_their_tenants_ceiling() {
    let dir = Folder::new();
    let server = serve(&dir);
    let stops = vec!["\u{7}".repeat(1_024); 32];
    let body =
        json!({"prompt": "a", "n": 128, "max_tokens": 1_000, "ignore_eos": true, "stop": stops});
    fill(&server, || {
        let sequences = || {
            ["running", "waiting"].map(|it| metric(&server, &format!("vllm:num_requests_{it}"), ""))
        };
        let refusals = || server.log().matches(r#""status":429"#).count();
        let before = sequences().iter().sum::<f64>();
        let mut stream = raw(&server, post("/v1/completions", "a", "", &body));
        eventually("it was queued or refused", || {
            refusals() > 0 || sequences().iter().sum::<f64>() > before
        });
        if refusals() == 0 { Ok(stream) } else { Err(body_after(&head(&mut stream), &mut stream)) }
    });
}

#[test]
fn a_stream_that_is_not_read_ends_at_its_tenants_ceiling() {
    let dir = Folder::new();
    let keys = dir.replace("keys", "ann a\n");
    let flags = ["--keys", &keys, "--request-memory", "8", "--idle-timeout", "1h"];
    let server = Fixture::cpu("llama").serve(&flags);
    // Its backlog would pass 4 MiB before it was cut off for its length.
    let body = json!({
        "prompt": noise(1, 1_000), "n": 64, "max_tokens": 0, "echo": true, "logprobs": 20,
        "stream": true,
    });
    let stream = raw(&server, request("a", body));
    eventually("it ran", || metric(&server, "vllm:prompt_tokens_total", "") > 0.0);
    eventually("it was stopped", || {
        metric(&server, "vllm:num_requests_waiting", "")
            + metric(&server, "vllm:num_requests_running", "")
            == 0.0
    });
    assert!((1.0..4.2).contains(&used(&server)), "{}", used(&server));
    let text = rest(stream);
    assert!(text.contains("bytes of request memory") && text.contains("[DONE]"));
    eventually("the memory returned", || used(&server) < 0.2);
}

#[test]
fn a_request_that_could_never_fit_is_refused_by_the_limits_name() {
    let dir = Folder::new();
    let server = serve(&dir);
    for body in [
        json!({"prompt": "a", "kv_transfer_params": vec![json!({"a": [0]}); 20_000]}),
        json!({"prompt": noise(1, 999), "n": 48, "max_tokens": 0, "echo": true, "logprobs": 20}),
    ] {
        let (status, reply) = server.client.with_key("a").post("/v1/completions", &body);
        assert!(status == 413 && reply.to_string().contains("bytes of request memory"), "{reply}");
    }
    assert_eq!(metric(&server, "vllm:prompt_tokens_total", ""), 0.0);
}

#[test]
fn a_reply_that_is_written_as_it_is_read_is_whole_and_has_its_length() {
    let dir = Folder::new();
    let server = serve(&dir);
    let prompts = [vec![longest_token(&server); 1_000], noise(1, 783)];
    let body = |prompt: Value, n: u32| json!({"prompt": prompt, "n": n, "max_tokens": 0, "echo": true, "return_token_ids": true});
    let mut stream = raw(&server, post("/v1/completions", "b", "", body(json!(prompts), 128)));
    let reply = body_after(&head(&mut stream), &mut stream);
    assert!(reply.to_string().len() > 2 << 20 && reply["usage"]["prompt_tokens"] == 1_783);
    let alone = prompts.map(|it| server.client.with_key("b").complete(&body(json!(it), 1)));
    for index in 0..256 {
        let mut expected = alone[index / 128].clone();
        expected["index"] = index.into();
        assert!(reply["choices"][index] == expected, "choice {index}");
    }
}

#[test]
fn a_tenants_bodies_wait_unread_beyond_its_room_and_hold_up_no_other_tenant() {
    let dir = Folder::new();
    let server = serve(&dir);
    let announce = || {
        let head = "POST /tokenize HTTP/1.1\r\nhost: test\r\nauthorization: Bearer a";
        raw(&server, format!("{head}\r\nexpect: 100-continue\r\ncontent-length: 1000000\r\n\r\n"))
    };
    let invited = |mut stream: TcpStream| {
        assert!(head(&mut stream).starts_with("HTTP/1.1 100"));
        stream
    };
    let mut arriving = vec![invited(announce()), invited(announce())];
    let waiting = announce();
    eventually("it arrived", || metric(&server, "plimsoll_http_in_flight", "") == 3.0);
    assert!(status(&server, "b") == 200 && used(&server) > 1.9);
    waiting.set_nonblocking(true).unwrap();
    assert_eq!(waiting.peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    waiting.set_nonblocking(false).unwrap();
    arriving.pop();
    invited(waiting);
}
