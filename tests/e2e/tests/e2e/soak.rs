//! Eight tenants, 64 connections and a pool of one window. `SOAK_REQUESTS` sets the length.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::harness::{Client, Fixture, Server, noise};
use crate::operator::{Folder, eventually, metric, raw, request};

const TENANTS: u64 = 8;
const CONNECTIONS: usize = 64;
/// What the allocator may still gain after the first quarter of the requests.
const GROWTH_KIB: u64 = 8 << 10;

/// Every request differs. They start in one of a few ways, whoever sends them, and half sample.
fn body(index: u64) -> Value {
    let dice: Vec<_> = noise(index, 3).into_iter().map(|throw| throw as usize - 20).collect();
    let prompt = [noise(index % 3, dice[0]), noise(index + 3, 1 + dice[1])].concat();
    json!({
        "prompt": prompt, "max_tokens": 1 + dice[2] / 2, "temperature": index / TENANTS % 2,
        "seed": index, "logprobs": 2, "ignore_eos": true, "return_token_ids": true,
    })
}

/// Leaves before the reply starts, or some way into it.
fn abandon(server: &Server, key: &str, index: u64) {
    let mut body = body(index);
    (body["max_tokens"], body["stream"]) = (json!(700), json!(true));
    let stream = raw(server, request(key, body));
    stream.take(index % 3 * 900).read_to_end(&mut Vec::new()).unwrap();
}

/// The answers of the requests that were not abandoned.
fn crowd(server: &Server, requests: Range<u64>) -> Vec<(u64, Value)> {
    let next = AtomicU64::new(requests.start);
    let connection = || {
        let mut answers = Vec::new();
        let client = Client::new(&server.client.url);
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let key = format!("secret-{}", index % TENANTS);
            match index {
                _ if index >= requests.end => return answers,
                _ if index.is_multiple_of(5) => abandon(server, &key, index),
                _ => answers.push((index, client.with_key(&key).complete(&body(index)))),
            }
        }
    };
    thread::scope(|scope| {
        let all = [(); CONNECTIONS].map(|()| scope.spawn(connection));
        all.into_iter().flat_map(|connection| connection.join().unwrap()).collect()
    })
}

/// Waits for every page to return, and gives the resident memory.
fn at_rest(server: &Server) -> u64 {
    for gauge in ["plimsoll_http_in_flight", "vllm:num_requests_waiting", "plimsoll_kv_pages_used"]
    {
        eventually(&format!("{gauge} was zero"), || metric(server, gauge, "") == 0.0);
    }
    let status = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn in_a_crowd_every_answer_equals_its_solo_run_and_every_page_returns() {
    let total = env::var("SOAK_REQUESTS").map_or(500, |count| count.parse().unwrap());
    let (dir, fixture) = (Folder::new(), Fixture::cpu("llama_tight"));
    let keys: Vec<_> = (0..TENANTS).map(|tenant| format!("t{tenant} secret-{tenant}")).collect();
    let (keys, audit) = (dir.replace("keys", keys.join("\n")), dir.path("audit"));
    let server =
        fixture.serve(&["--keys", &keys, "--audit-log", &audit, "--canary-interval", "200ms"]);

    let mut answers = crowd(&server, 0..total / 4);
    let early = at_rest(&server);
    answers.extend(crowd(&server, total / 4..total));
    let late = at_rest(&server);

    let count = |name| metric(&server, name, "");
    let (preemptions, hits) =
        (count("vllm:num_preemptions_total"), count("vllm:prefix_cache_hits_total"));
    let cancelled = metric(&server, "plimsoll_requests_total", "cancelled");
    println!(
        "{} answers, {cancelled} cancelled, {preemptions} preemptions, {hits} cached tokens, {} canaries; resident {early} KiB, then {late} KiB",
        answers.len(),
        count("plimsoll_canaries_total"),
    );
    assert!(preemptions > 0.0 && hits > 0.0 && cancelled > 0.0, "the soak was too gentle");
    assert_eq!((count("plimsoll_stamp_failures_total"), count("plimsoll_ready")), (0.0, 1.0));
    assert!(late <= early + GROWTH_KIB, "memory grew");
    // Nobody waits for the last record of a request whose client has left.
    eventually("every request had its two records", || {
        let records = fs::read_to_string(&audit).unwrap();
        let count = |event| records.matches(&format!(r#""event":"{event}""#)).count();
        count("end") >= answers.len() && count("admit") == count("end") && count("gap") == 0
    });

    let solo = fixture.serve(&[]);
    assert_eq!(answers.len() as u64, total - total.div_ceil(5));
    for (index, answer) in answers {
        let mut body = body(index);
        body["cache_salt"] = index.to_string().into();
        assert_eq!(answer, solo.client.complete(&body), "request {index}");
    }
}
