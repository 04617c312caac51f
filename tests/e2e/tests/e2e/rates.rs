//! Limits a minute, weights and expiry, on a running server. Rates over time are tested where the
//! clock is simulated: in `runtime/tenancy` and `runtime/engine`.

use serde_json::json;

use crate::harness::{Fixture, Server, noise};
use crate::operator::*;

/// The status, and the figures of these headers.
fn send<const N: usize>(
    server: &Server,
    key: &str,
    tokens: u32,
    names: [&str; N],
) -> (u16, [u64; N]) {
    let body = json!({"prompt": noise(1, 17), "max_tokens": tokens, "ignore_eos": true});
    let reply =
        server.client.with_key(key).open("POST", "/v1/completions", body.to_string().as_bytes());
    let figure =
        |name| reply.headers()[name].to_str().unwrap().trim_end_matches('s').parse().unwrap();
    (reply.status().as_u16(), names.map(figure))
}

#[test]
fn a_limit_is_the_tenants_counts_what_ran_outlasts_a_reload_and_gives_429_with_its_wait() {
    let dir = Folder::new();
    let file = "ann a tokens_per_minute=50\nann a2\nbo b requests_per_minute=2\ncy c\n\
                cy old expires=2001-01-31\n";
    let server = Fixture::cpu("llama").serve(&["--keys", &dir.replace("keys/keys", file)]);
    let tokens = ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens"];
    assert_eq!(send(&server, "a", 3, tokens), (200, [50, 30]));
    assert_eq!(send(&server, "a", 9_999, tokens), (400, [50, 30]));
    assert_eq!(send(&server, "a2", 20, tokens), (200, [50, 0]));
    let (status_of_a, [wait, reset]) =
        send(&server, "a", 1, ["retry-after", "x-ratelimit-reset-tokens"]);
    assert!(status_of_a == 429 && (2..=60).contains(&wait) && reset > wait, "{wait} {reset}");

    let requests = ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests"];
    let replies = [(); 3].map(|()| send(&server, "b", 1, requests));
    assert_eq!(replies, [(200, [2, 1]), (200, [2, 0]), (429, [2, 0])]);
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1});
    let (_, error) = server.client.with_key("b").post("/v1/messages", &chat);
    assert!(error["error"]["message"].as_str().unwrap().contains("2 requests a minute"), "{error}");

    let free = rest(raw(&server, request("c", json!({"prompt": "a", "max_tokens": 1}))));
    assert!(free.starts_with("HTTP/1.1 200") && !free.contains("x-ratelimit"), "{free}");
    let expired = rest(raw(&server, request("old", json!({"prompt": "a"}))));
    assert!(expired.starts_with("HTTP/1.1 401") && expired.contains("has expired"), "{expired}");

    dir.replace("keys/keys", "bo b2 requests_per_minute=3\n");
    eventually("the new key worked", || status(&server, "b2") == 200);
    assert_eq!(send(&server, "b2", 1, requests), (429, [3, 0]));
}

#[test]
fn a_keys_weight_reaches_the_scheduler() {
    let dir = Folder::new();
    let keys = dir.replace("keys/keys", "ann a weight=5\nbo b\n");
    let server = Fixture::cpu("llama").serve(&["--keys", &keys, "--admin-listen", "127.0.0.1:0"]);
    let long = json!({"prompt": "a", "n": 128, "max_tokens": 100, "ignore_eos": true});
    let flood = |key| [(); 4].map(|()| raw(&server, request(key, &long)));
    let _floods = (flood("b"), flood("a"));
    let running = |tenant| crate::admin::tenant_metric(&server, "running", tenant);
    // Equals would have 16 places each, or more while the other's sequences pause.
    eventually("the batch was shared five to one", || {
        let (ann, bo) = (running("ann"), running("bo"));
        (1.0..=8.0).contains(&bo) && ann >= 24.0
    });
}
