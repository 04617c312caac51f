//! Hostile tenants beside a polite one, while the logs and the keys are tampered with, in a server
//! whose memory is capped at its plan. `CHAOS_REQUESTS` sets the length, and `CHAOS_SEED` the dice.

mod hostile;
mod vandal;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs, thread};

use plimsoll::__private::Workers;
use plimsoll::__private::capacity::Hosting;
use serde_json::{Value, json};

use crate::harness::{Client, Fixture, Server, noise};
use crate::operator::{Folder, eventually, limit, metric, signal};
use vandal::Vandal;

const HOSTILE: [&str; 3] = ["greedy", "rude", "revoked"];
/// The threads of each tenant, the polite one too.
const THREADS: usize = 3;
const QUESTIONS: u64 = 48;

fn key(tenant: &str) -> String {
    format!("{tenant}-0123456789abcdef")
}

/// Greedy and sampled, a few of them under a schema.
fn question(index: u64) -> Value {
    let mut body = json!({
        "prompt": noise(index, 1 + index as usize * 2), "max_tokens": 1 + index % 7, "seed": index,
        "temperature": index % 2, "logprobs": 2, "return_token_ids": true,
    });
    if index.is_multiple_of(16) {
        body["response_format"] = json!({"type": "json_object"});
    }
    body
}

/// The plan's total, and that with its grammars' processes. Both are within the plan's peak.
fn planned_bytes(name: &str) -> (u64, u64) {
    let deployment = plimsoll_fixtures::cpu().into_iter().find(|found| found.name == name).unwrap();
    let Workers::Single(worker) = deployment.workers else { panic!("{name} is split") };
    let (capacity, budget) = (worker.capacity, worker.capacity.devices()[0]);
    let own = budget.total(capacity.promise()).0;
    (own, own + Hosting::new(Some(budget.reserve), capacity.context(), 1).grammars.0)
}

/// The resident bytes of a process and of all that it started, with shared pages counted once.
fn resident(process: u32) -> u64 {
    let read =
        |file: &str| fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default();
    let rollup = read("smaps_rollup");
    let own = rollup.split_whitespace().skip_while(|word| *word != "Pss:").nth(1);
    let children = read(&format!("task/{process}/children"));
    let children = children.split_whitespace().map(|child| resident(child.parse().unwrap()));
    own.map_or(0, |kibibytes| kibibytes.parse::<u64>().unwrap() << 10) + children.sum::<u64>()
}

#[test]
fn a_polite_tenant_gets_every_answer_whatever_the_others_do() {
    let setting = |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
    let (total, seed) = (setting("CHAOS_REQUESTS", 1_500), setting("CHAOS_SEED", 1));
    let (dir, fixture, (cap, plan)) =
        (Folder::new(), Fixture::cpu("llama"), planned_bytes("llama"));
    let solo = fixture.serve(&[]);
    let answers: Vec<_> = (0..QUESTIONS).map(|at| solo.client.complete(&question(at))).collect();
    drop(solo);

    let mut vandal = Vandal::new(&dir, seed);
    let mut command = fixture.serving(&["--keys", &vandal.keys, "--audit-log", &vandal.audit]);
    limit(command.args(["--canary-interval", "500ms"]), libc::RLIMIT_DATA as _, cap);
    let (mut server, _unread_log) = Server::unheard(command);

    let (sent, answered, mut peak) = (AtomicU64::new(0), AtomicU64::new(0), 0);
    let next = || Some(sent.fetch_add(1, Relaxed)).filter(|&index| index < total);
    let polite = || {
        let client = Client::new(&server.client.url).with_key(&key("polite"));
        while let Some(index) = next() {
            let at = index % QUESTIONS;
            assert_eq!(client.complete(&question(at)), answers[at as usize], "request {index}");
            answered.fetch_add(1, Relaxed);
        }
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for _ in 0..THREADS {
            threads.push(scope.spawn(polite));
            for tenant in HOSTILE {
                let (server, seeds) = (&server, std::iter::from_fn(next));
                let seeds = seeds.map(move |index| seed << 32 | index);
                threads.push(scope.spawn(move || hostile::run(server, &key(tenant), seeds)));
            }
        }
        while !threads.iter().all(|thread| thread.is_finished()) {
            vandal.strike(&server);
            assert_eq!(Client::new(&server.client.url).get("/health").0, 200);
            peak = peak.max(resident(server.child.id()));
        }
    });

    for gauge in ["plimsoll_http_in_flight", "vllm:num_requests_waiting", "plimsoll_kv_pages_used"]
    {
        eventually(&format!("{gauge} was zero"), || metric(&server, gauge, "") == 0.0);
    }
    let count = |name, label| metric(&server, name, label) as u64;
    let (admitted, answered) = (count("plimsoll_requests_total", ""), answered.into_inner());
    let cancelled = count("plimsoll_requests_total", "cancelled");
    assert!(answered > 0 && cancelled > 0, "the chaos was too gentle");
    assert_eq!((count("plimsoll_stamp_failures_total", ""), count("plimsoll_ready", "")), (0, 1));
    let (_, metrics) = Client::new(&server.client.url).get("/metrics");
    let was_sent = |status| metrics.contains(&format!("status=\"{status}\""));
    assert!(was_sent(400) && was_sent(401) && !was_sent(500), "{metrics}");
    assert!((1..=plan).contains(&peak), "{peak} bytes were resident, of {plan} planned");
    signal(&server, libc::SIGTERM);
    eventually("the server exited", || server.child.try_wait().unwrap().is_some());
    assert!(server.child.wait().unwrap().success());
    let removed = vandal.check_the_audit(admitted, answered);
    println!(
        "{total} requests: {admitted} admitted, {answered} of them polite, {cancelled} cancelled; \
         {removed} records removed and counted; at most {} of {} MiB resident",
        peak >> 20,
        plan >> 20
    );
}
