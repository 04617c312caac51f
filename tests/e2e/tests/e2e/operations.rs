//! Metrics, logs, overrides, the limits on connections, and draining.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Fixture, Server, noise};
use crate::operator::*;

/// A stream that outlasts any test, and soon fills a socket that nobody reads.
fn endless(server: &Server) -> TcpStream {
    let body = json!({
        "prompt": "a", "n": 128, "max_tokens": 1_000, "ignore_eos": true, "stream": true,
    });
    let stream = raw(server, request("any", body));
    eventually("it ran", || metric(server, "vllm:generation_tokens_total", "") > 100.0);
    stream
}

#[test]
fn metrics_and_logs_count_a_request_under_the_names_that_dashboards_read() {
    let name = r#"a "b" \c"#;
    let server =
        Fixture::cpu("llama").env("PLIMSOLL_SERVED_MODEL_NAME", format!("{name},other")).serve(&[]);
    let body =
        json!({"model": "other", "prompt": noise(1, 17), "max_tokens": 5, "ignore_eos": true});
    let reply = server.client.open("POST", "/v1/completions", body.to_string().as_bytes());
    assert_eq!(reply.status(), 200);
    assert_eq!(
        server.client.post("/v1/completions", &json!({"model": "llama", "prompt": "a"})).0,
        404
    );

    eventually("the engine was idle", || metric(&server, "vllm:num_requests_running", "") == 0.0);
    for (series, expected) in [
        ("num_requests_waiting", 0),
        ("kv_cache_usage_perc", 0),
        ("cache_config_info", 1),
        ("prompt_tokens_total", 17),
        ("generation_tokens_total", 5),
        ("request_success_total", 1),
        ("time_to_first_token_seconds_count", 1),
        ("inter_token_latency_seconds_count", 4),
        ("e2e_request_latency_seconds_count", 1),
        ("request_queue_time_seconds_count", 1),
        ("request_prefill_time_seconds_count", 1),
        ("request_decode_time_seconds_count", 1),
        ("request_prompt_tokens_sum", 17),
        ("request_generation_tokens_sum", 5),
    ] {
        let found = metric(&server, &format!("vllm:{series}"), r#"model_name="a \"b\" \\c""#);
        assert_eq!(found, f64::from(expected), "{series}");
    }

    eventually("the end was logged", || server.log().contains("request ended"));
    let id = reply.headers()["x-request-id"].to_str().unwrap();
    let line = json_lines(&server.log()).into_iter().find(|line| line["request_id"] == id).unwrap();
    assert_eq!(json!([line["outcome"], line["completion_tokens"]]), json!(["length", 5]));
}

#[test]
fn a_chat_template_can_be_replaced_at_start_up() {
    let dir = Folder::new();
    let template = dir.replace("template", "\u{feff}Q: {{ messages[0].content }}\r\nA:");
    let server = Fixture::cpu("llama").serve(&["--chat-template", &template]);
    let tokens = |body: Value| {
        server.client.post("/tokenize", &body).1["tokens"].as_array().cloned().unwrap()
    };
    assert_eq!(
        tokens(json!({"messages": [{"role": "user", "content": "hi"}]})),
        tokens(json!({"prompt": "Q: hi\nA:"}))
    );
}

#[test]
fn a_client_that_dawdles_is_cut_off() {
    let server = Fixture::cpu("llama").serve(&["--header-timeout", "1s", "--idle-timeout", "1s"]);
    let whole = request("any", json!({"prompt": "a"}));
    let head = "GET /live HTTP/1.1\r\nhost: test\r\n";
    let streams = [
        (raw(&server, ""), ""),
        (raw(&server, head), "HTTP/1.1 408"),
        (raw(&server, format!("{head}\r\n")), "HTTP/1.1 200"),
        (raw(&server, &whole[..whole.len() - 1]), "HTTP/1.1 400"),
        (raw(&server, format!("{head}cookie: {}", "a".repeat(70_000))), "HTTP/1.1 431"),
    ];
    let _unread = endless(&server);
    for (stream, expected) in streams {
        assert_eq!(rest(stream).get(..12).unwrap_or_default(), expected);
    }
    eventually("the stream was given up", || {
        metric(&server, "plimsoll_requests_total", "cancelled") == 1.0
    });
    eventually("its connection closed", || metric(&server, "plimsoll_http_in_flight", "") == 0.0);
    eventually("its pages returned", || metric(&server, "plimsoll_kv_pages_used", "") == 0.0);
}

#[test]
fn past_the_limit_of_connections_requests_get_429_and_health_stays_200() {
    let server = Fixture::cpu("llama").serve(&["--max-connections", "2", "--header-timeout", "1h"]);
    let ask = || rest(raw(&server, request("any", json!({"prompt": "a", "max_tokens": 1}))));
    let held = [raw(&server, ""), raw(&server, "")];
    let refusal = ask();
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("retry-after"), "{refusal}");
    assert_eq!(server.client.get("/health").0, 200);
    drop(held);
    eventually("there was room", || ask().starts_with("HTTP/1.1 200"));
}

#[test]
fn sigterm_refuses_new_requests_and_lets_running_ones_finish() {
    let mut server = Fixture::cpu("llama").serve(&["--drain-timeout", "1h"]);
    let body =
        json!({"prompt": noise(1, 17), "max_tokens": 300, "temperature": 0, "ignore_eos": true});
    let expected = server.client.complete(&body);
    // A request whose last byte is held back runs for exactly as long as the test needs.
    let whole = request("any", &body);
    let (start, end) = whole.split_at(whole.len() - 1);
    let mut running = raw(&server, start);
    eventually("it arrived", || metric(&server, "plimsoll_http_in_flight", "") == 1.0);

    signal(&server, libc::SIGTERM);
    eventually("health failed", || server.client.get("/health").1.contains("draining"));
    assert_eq!((server.client.get("/health").0, server.client.get("/live").0), (503, 200));
    assert_eq!(server.client.post("/v1/completions", &body).0, 503);
    running.write_all(end.as_bytes()).unwrap();
    let reply: Value =
        serde_json::from_str(rest(running).split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(reply["choices"][0], expected);
    exits_cleanly(&mut server);
}

#[test]
fn sigterm_waits_for_a_reply_that_is_still_being_written() {
    // One fits the kernel's buffers, and one does not.
    for choices in [2, 32] {
        let mut server = Fixture::cpu("llama").serve(&["--drain-timeout", "1h"]);
        let body = json!({
            "prompt": noise(1, 500), "n": choices, "max_tokens": 0, "echo": true, "logprobs": 20,
        });
        let mut reply = raw(&server, request("any", body));
        reply.read_exact(&mut [0; 12]).unwrap();
        signal(&server, libc::SIGTERM);
        eventually("it drained", || server.log().contains(r#""draining","requests":1"#));
        assert_eq!(metric(&server, "plimsoll_http_in_flight", ""), 1.0);

        let reply: Value =
            serde_json::from_str(rest(reply).split_once("\r\n\r\n").unwrap().1).unwrap();
        assert_eq!(reply["choices"].as_array().unwrap().len(), choices);
        exits_cleanly(&mut server);
    }
}

#[test]
fn after_the_drain_timeout_a_stream_ends_with_an_error_and_its_audit_record() {
    let dir = Folder::new();
    let mut server =
        Fixture::cpu("llama").serve(&["--drain-timeout", "0", "--audit-log", &dir.path("audit")]);
    let stream = endless(&server);
    signal(&server, libc::SIGTERM);
    assert!(rest(stream).contains("the engine has stopped"));
    exits_cleanly(&mut server);
    let records = request_records(&dir.path("audit"));
    assert_eq!(records[1]["outcome"], "failed");
}

#[test]
fn a_request_for_no_route_leaves_its_connection_usable() {
    let (server, body) = (Fixture::cpu("llama").serve(&[]), "a".repeat(300_000));
    let post = |path| {
        format!(
            "POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    let last = request("any", json!({"prompt": "a", "max_tokens": 1}));
    let replies = rest(raw(&server, post("/v1/embeddings") + &post("/health") + &last));
    let statuses: Vec<_> = replies.split("HTTP/1.1 ").skip(1).map(|reply| &reply[..3]).collect();
    assert_eq!(statuses, ["404", "405", "200"]);
}
