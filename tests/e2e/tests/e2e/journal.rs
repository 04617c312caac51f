//! What the audit log says of the process, of its pool, and of a request's times and names.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Fixture, noise};
use crate::operator::*;

fn records(path: &str) -> Vec<Value> {
    json_lines(&fs::read_to_string(path).unwrap())
}

fn find(path: &str, event: &str) -> Vec<Value> {
    records(path).into_iter().filter(|record| record["event"] == event).collect()
}

#[test]
fn a_run_is_recorded_from_its_start_to_its_stop_and_a_tenant_is_cleared_only_without_pages() {
    let dir = Folder::new();
    let (keys, audit) =
        (dir.replace("keys/keys", "ann one id=a\nbo two id=b\n"), dir.path("log/audit"));
    let flags = ["--keys", &keys, "--audit-log", &audit, "--worker-name", "w"];
    let mut server = Fixture::cpu("llama").env("PLIMSOLL_CANARY_INTERVAL", "500ms").serve(&flags);
    // The first leaves two pages in the cache, and the second none.
    let ann = server.client.with_key("one");
    ann.answer(&noise(1, 40), 3);
    server.client.with_key("two").answer(&noise(2, 3), 3);
    let cleared = || Vec::from_iter(find(&audit, "cleared").iter().map(|it| it["tenant"].clone()));
    eventually("one was cleared", || !cleared().is_empty());
    assert_eq!(cleared(), ["bo"]);
    assert_eq!(ann.open("POST", "/flush_cache", b"").status(), 200);
    eventually("both were", || cleared() == ["bo", "ann"]);

    dir.replace("keys/keys", "ann\n");
    eventually("the file was refused", || find(&audit, "keys_refused").len() == 1);
    dir.replace("keys/keys", "ann one id=a running=1\ncy two id=c\n");
    eventually("the keys changed", || find(&audit, "keys").len() == 2);
    let change = |change, tenant, id| json!({"change": change, "tenant": tenant, "key_id": id});
    assert_eq!(
        find(&audit, "keys")[1]["keys"],
        json!([
            change("revoked", "bo", "b"),
            change("changed", "ann", "a"),
            change("granted", "cy", "c")
        ])
    );
    eventually("a later canary passed", || find(&audit, "canary").len() > 1);
    signal(&server, libc::SIGTERM);
    exits_cleanly(&mut server);

    let records = records(&audit);
    assert!(records[0]["event"] == "start" && records.last().unwrap()["event"] == "stop");
    assert_eq!(records[0]["serving"]["fingerprint"], find(&audit, "end")[0]["fingerprint"]);
    for (seq, record) in (1..).zip(&records) {
        assert!(record["seq"] == seq && record["worker"] == "w", "{record}");
        assert_eq!(record["run"].as_str().unwrap(), records[0]["run"]);
    }
}

#[test]
#[cfg(feature = "gpu")]
fn a_device_fault_is_recorded() {
    let dir = Folder::new();
    let (trigger, audit) = (dir.path("keys/fault"), dir.path("log/audit"));
    let fixture = Fixture::gpu("llama").env("GPU_SIM_FAULT_FILE", &trigger);
    let server = fixture.serve(&["--audit-log", &audit]);
    assert!(find(&audit, "health").is_empty());
    fs::write(&trigger, "").unwrap();
    server.client.post("/v1/completions", &json!({"prompt": "a", "max_tokens": 2}));
    eventually("it was recorded", || !find(&audit, "health").is_empty());
    assert_eq!(find(&audit, "health")[0]["status"], "device_fault");
}

#[test]
fn a_callers_names_for_its_request_reach_both_logs_with_its_times() {
    let (dir, parent) = (Folder::new(), "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01");
    let audit = dir.path("log/audit");
    let server = Fixture::cpu("llama").serve(&["--audit-log", &audit]);
    let headers = format!("\r\ntraceparent: {parent}\r\nx-request-id: req_checkout-42\r\n");
    let sent =
        request("any", json!({"prompt": "a", "max_tokens": 2})).replacen("\r\n", &headers, 1);
    assert!(rest(raw(&server, sent)).contains("x-client-request-id: req_checkout-42"));
    let line = || json_lines(&server.log()).into_iter().find(|it| it["message"] == "request ended");
    eventually("it was logged", || line().is_some());
    for (record, total) in [(line().unwrap(), "ms"), (find(&audit, "end").remove(0), "total_ms")] {
        assert!(
            record["traceparent"] == parent && record["client_request_id"] == "req_checkout-42"
        );
        let times =
            ["queue_ms", "first_token_ms", total].map(|name| record[name].as_u64().unwrap());
        assert!(times.is_sorted(), "{record}");
    }
}
