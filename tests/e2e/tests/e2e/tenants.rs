//! Tenants' limits, certificates, the audit log and the sandbox, on a running server.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::harness::{Fixture, Server, noise};
use crate::operator::*;

const KEYS: &str = "ann ann-secret id=laptop\nbo bo-secret\n";

/// Makes `NAME/cert.pem` and `NAME/key.pem`, and gives the first one's path.
fn certificate(dir: &Folder, name: &str) -> String {
    let (cert, key) = (dir.path(&format!("{name}/cert.pem")), dir.path(&format!("{name}/key.pem")));
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
                     -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let mut openssl = Command::new("openssl");
    openssl.args(arguments.split(' ')).args(["-out", &cert, "-keyout", &key]);
    assert!(openssl.output().expect("openssl is needed").status.success());
    cert
}

fn presents(server: &Server, cert: &str) -> bool {
    let root = Certificate::from_pem(&fs::read(cert).unwrap()).unwrap();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&[root]))
        .unversioned_rustls_crypto_provider(plimsoll_tenancy::tls::provider());
    let agent =
        ureq::Agent::config_builder().proxy(None).tls_config(tls.build()).build().new_agent();
    agent.get(format!("{}/health", server.client.url)).call().is_ok()
}

/// Whether `verify` succeeded, and the names of the checks that failed.
fn verify(fixture: &Fixture, server: &Server, arguments: &[&str]) -> (bool, Vec<String>) {
    let output = fixture
        .command()
        .args(["verify", &server.client.url, "--json"])
        .args(arguments)
        .output()
        .unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    let report: Value = serde_json::from_slice(&output.stdout).expect(&complaint);
    assert_eq!(report["passed"], output.status.success());
    let failed =
        report["checks"].as_array().unwrap().iter().filter(|check| check["passed"] != true);
    println!("{report:#}");
    (output.status.success(), failed.map(|check| check["name"].as_str().unwrap().into()).collect())
}

#[test]
fn only_the_declared_routes_are_open_and_they_name_no_tenant() {
    let dir = Folder::new();
    let server =
        Fixture::cpu("llama").serve(&["--keys", &dir.replace("keys", "tenant-ann ann-secret")]);
    assert_eq!(status(&server, "ann-secret"), 200);
    let sglangs = ["/health_generate", "/ready", "/v1/loads", "/model_info", "/get_server_info"];
    for path in
        ["/health", "/live", "/version", "/metrics", "/v1/models"].into_iter().chain(sglangs)
    {
        let (status, body) = server.client.get(path);
        assert!(status == 200 && !body.contains("tenant-ann"), "{path}: {body}");
        assert_eq!(server.client.post(path, &json!({})).0, 401, "{path}");
    }
    let account = "/client/v4/accounts/a/ai";
    let (run, models) = (format!("{account}/run/llama"), format!("{account}/v1/models"));
    let api = [
        "/v1/completions",
        "/v1/chat/completions",
        "/tokenize",
        "/detokenize",
        &run,
        &models,
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/generate",
        "/flush_cache",
        "/abort_request",
    ];
    for path in
        api.into_iter().chain(["/", "/health/", "/healthz", "/v1/models/llama", "//metrics"])
    {
        for client in [server.client.clone(), server.client.with_key("ann-secre")] {
            assert_eq!((client.get(path).0, client.post(path, &json!({})).0), (401, 401), "{path}");
        }
    }
    let ann = server.client.with_key("ann-secret");
    assert_eq!((ann.get("/healthz").0, ann.get("/v1/completions").0), (404, 405));
}

#[test]
fn the_isolation_acceptance_script_passes() {
    let dir = Folder::new();
    let server = Fixture::cpu("llama").serve(&["--keys", &dir.replace("keys", KEYS)]);
    server.accepts("isolation.py", &["--key", "ann-secret", "--other-key", "bo-secret"]);
}

#[test]
fn a_keys_ceilings_get_its_tenant_429_and_leave_others_alone() {
    let dir = Folder::new();
    let keys = dir.replace("keys", "ann ann-secret running=1 queued=0\nbo bo-secret");
    let server = Fixture::cpu("llama").serve(&["--keys", &keys]);
    let long = json!({"prompt": "a", "n": 128, "max_tokens": 1_000, "ignore_eos": true});
    let running = raw(&server, request("ann-secret", long));
    eventually("it ran", || metric(&server, "vllm:num_requests_running", "") == 1.0);
    let refusal = rest(raw(&server, request("ann-secret", json!({"prompt": "a"}))));
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("retry-after"), "{refusal}");
    assert_eq!((status(&server, "bo-secret"), server.client.get("/health").0), (200, 200));
    drop(running);
    eventually("there was room", || status(&server, "ann-secret") == 200);
}

#[test]
fn a_request_that_cannot_start_and_may_not_wait_gets_its_limits_status() {
    let dir = Folder::new();
    let (keys, audit) = (dir.replace("keys", "ann a queued=0\nbo b\n"), dir.path("log/audit"));
    let flags = ["--keys", &keys, "--max-queued", "0", "--audit-log", &audit];
    let server = Fixture::cpu("llama").serve(&flags);
    let mut seed = 0;
    for (key, refusal) in [("a", "429"), ("b", "503")] {
        eventually("one was refused", || {
            // The batch has places for all of them, but a step has rows for only one.
            let burst = [(); 8].map(|()| {
                seed += 1;
                raw(&server, request(key, json!({"prompt": noise(seed, 1_000), "max_tokens": 1})))
            });
            let statuses = burst.map(|stream| rest(stream)[9..12].to_owned());
            assert!(statuses.iter().all(|it| it == "200" || it == refusal), "{statuses:?}");
            assert!(statuses.contains(&"200".into()));
            statuses.contains(&refusal.into())
        });
    }
    assert!(!fs::read_to_string(audit).unwrap().contains("failed"));
}

#[test]
fn certificates_rotate_in_the_sandbox_and_verify_passes_over_tls() {
    let (dir, fixture) = (Folder::new(), Fixture::cpu("llama"));
    let (old, new) = (certificate(&dir, "tls/old"), certificate(&dir, "tls/new"));
    let (live, keys) = (dir.relink("tls/live", "old"), dir.replace("keys/keys", KEYS));
    let (cert, key) = (format!("{live}/cert.pem"), format!("{live}/key.pem"));
    let server = fixture.serve(&["--tls-cert", &cert, "--tls-key", &key, "--keys", &keys]);
    assert!(presents(&server, &old) && !presents(&server, &new));

    dir.replace("tls/old/key.pem", fs::read(dir.path("tls/new/key.pem")).unwrap());
    eventually("the log said why", || server.log().contains("the key is not the certificate's"));
    assert!(presents(&server, &old));
    dir.relink("tls/live", "new");
    eventually("the new certificate was served", || presents(&server, &new));
    assert_eq!(verify(&fixture, &server, &["--keys", &keys, "--ca", &new]), (true, vec![]));
}

#[test]
fn verify_fails_a_server_without_keys_or_with_a_smaller_window() {
    let (dir, fixture) = (Folder::new(), Fixture::cpu("llama"));
    let keys = dir.replace("keys", KEYS);
    let (passed, failed) = verify(&fixture, &fixture.serve(&[]), &["--keys", &keys]);
    assert!(!passed && failed == ["a key is required", "tenants share no cache"], "{failed:?}");

    let narrow = dir.replace("narrow", "ann ann-secret\nbo bo-secret kv_share=10%");
    let server = fixture.serve(&["--keys", &narrow]);
    let (passed, failed) = verify(&fixture, &server, &["--keys", &keys]);
    assert!(
        !passed && failed == ["window minus one: answered", "full window: answered"],
        "{failed:?}"
    );
    assert_eq!(verify(&fixture, &server, &["--keys", &narrow]), (true, vec![]));
}

#[test]
fn the_audit_log_says_who_was_served_and_follows_a_rotation_in_the_sandbox() {
    let dir = Folder::new();
    let (keys, audit) = (dir.replace("keys/keys", KEYS), dir.path("log/audit"));
    let server = Fixture::cpu("llama").serve(&["--keys", &keys, "--audit-log", &audit]);
    let ann = server.client.with_key("ann-secret");
    ann.answer(&noise(1, 40), 3);
    fs::rename(&audit, dir.path("log/audit.1")).unwrap();
    eventually("the log was made again", || fs::exists(&audit).unwrap());

    let body = json!({"prompt": noise(1, 40), "max_tokens": 5, "ignore_eos": true});
    let reply = ann.open("POST", "/v1/completions", body.to_string().as_bytes());
    let id = reply.headers()["x-request-id"].to_str().unwrap();
    let over = json!({"prompt": noise(2, 1_025), "max_tokens": 1});
    assert_eq!(server.client.with_key("bo-secret").post("/v1/completions", &over).0, 400);

    let version: Value = serde_json::from_str(&server.client.get("/version").1).unwrap();
    let records = request_records(&audit);
    let expected = json!({
        "v": 1, "time": records[1]["time"], "event": "end", "id": id, "tenant": "ann",
        "key_id": "laptop", "fingerprint": version["fingerprint"], "prompt_tokens": 40,
        "admitted": records[0]["time"], "cached_tokens": 32, "completion_tokens": 5, "outcome": "length",
    });
    expected.as_object().unwrap().iter().for_each(|(name, it)| assert_eq!(&records[1][name], it));
    assert_eq!(json!([records[3]["tenant"], records[3]["outcome"]]), json!(["bo", "rejected"]));
    assert_eq!(request_records(&dir.path("log/audit.1")).len(), 2);
}

#[test]
fn the_audit_log_counts_the_tokens_that_the_client_is_told_of_after_a_stop_string() {
    let dir = Folder::new();
    let audit = dir.path("log/audit");
    let server = Fixture::cpu("llama").serve(&["--audit-log", &audit]);
    let mut body = json!({"prompt": "a", "max_tokens": 200, "temperature": 0, "ignore_eos": true});
    let text = server.client.complete(&body)["text"].take();
    body["stop"] = json!(text.as_str().unwrap().chars().find(char::is_ascii_graphic).unwrap());
    body["n"] = json!(8);
    for _ in 0..8 {
        let (_, reply) = server.client.post("/v1/completions", &body);
        let record = request_records(&audit).pop().unwrap();
        assert_eq!(record["outcome"], "stop");
        assert_eq!(record["completion_tokens"], reply["usage"]["completion_tokens"]);
    }
}

#[test]
fn a_full_audit_log_stops_requests_unless_told_otherwise() {
    for (action, expected) in [("refuse", 503), ("continue", 200)] {
        let server =
            Fixture::cpu("llama").serve(&["--audit-log", "/dev/full", "--audit-on-error", action]);
        assert_eq!((status(&server, "any"), server.client.get("/health").0), (expected, expected));
        assert_eq!(server.client.get("/live").0, 200);
        assert_eq!(metric(&server, "plimsoll_audit_failing", ""), 1.0);
        assert_eq!(metric(&server, "plimsoll_requests_total", "") > 0.0, action == "continue");
    }
}

#[test]
fn a_marker_in_prompts_bad_requests_and_keys_is_written_nowhere() {
    const MARK: &str = "zqxmarkerxqz";
    let dir = Folder::new();
    let (key, audit) = (format!("key-{MARK}"), dir.path("log/audit"));
    let keys = dir.replace("keys/keys", format!("ann {key}"));
    let arguments = ["--keys", &keys, "--audit-log", &audit, "--log-level", "trace"];
    let mut server = Fixture::cpu("llama").env("RUST_LOG", "trace").serve(&arguments);
    let ann = server.client.with_key(&key);

    let chat = json!([{"role": "user", "content": MARK, "name": MARK}]);
    let format =
        |schema| json!({"type": "json_schema", "json_schema": {"name": MARK, "schema": schema}});
    let bodies = [
        json!({"prompt": MARK, "max_tokens": 2, "echo": true, "stop": MARK, "user": MARK, "cache_salt": MARK}),
        json!({"prompt": MARK, "max_tokens": 2, "stream": true, "kv_transfer_params": {MARK: MARK}}),
        json!({"prompt": MARK.repeat(200), "max_tokens": 2}),
        json!({"prompt": MARK, "model": MARK}),
        json!({"prompt": MARK, "max_tokens": MARK}),
        json!({"prompt": MARK, MARK: 1}),
        json!({"messages": chat, "max_tokens": 2}),
        json!({"messages": [{"role": MARK, "content": MARK}]}),
        json!({"messages": chat, "max_tokens": 2, "response_format": format(json!({"const": MARK}))}),
        json!({"messages": chat, "max_tokens": 2, "response_format": format(json!({"type": MARK}))}),
    ];
    let (run, unknown) =
        (format!("/client/v4/accounts/{MARK}/ai/run/{MARK}"), format!("/{MARK}?{MARK}"));
    let mut answered = 0;
    for path in ["/v1/completions", "/v1/chat/completions", "/tokenize", &run, &unknown] {
        for body in bodies.iter().map(Value::to_string).chain([format!("{{\"{MARK}"), MARK.into()])
        {
            let mut reply = ann.open("POST", path, body.as_bytes());
            reply.body_mut().read_to_vec().unwrap();
            answered += usize::from(reply.status() == 200);
        }
    }
    assert!(answered >= 3 && status(&server, MARK) == 401);
    let headers = format!("host: {MARK}\r\nx-request-id: {MARK}{MARK}\r\nconnection: close");
    for bytes in [
        format!("{MARK}\r\n\r\n"),
        format!("{MARK} /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n"),
        format!("GET /health HTTP/1.1\r\n{headers}\r\n{MARK}\r\n\r\n"),
        format!("POST /tokenize HTTP/1.1\r\n{headers}\r\ncontent-length: {MARK}\r\n\r\n"),
    ] {
        assert!(rest(raw(&server, bytes)).starts_with("HTTP/1.1 4"));
    }
    dir.replace("keys/keys", format!("ann {key} {MARK}"));
    eventually("the bad file was reported", || server.log().contains("not reloaded"));

    let metrics = server.client.get("/metrics").1;
    signal(&server, libc::SIGTERM);
    exits_cleanly(&mut server);
    for written in [metrics, server.log(), fs::read_to_string(audit).unwrap()] {
        assert!(written.lines().count() >= 6 && !written.contains(MARK), "{written}");
    }
}

#[test]
fn every_thread_of_a_server_is_in_the_sandbox() {
    let server = match Fixture::cpu("llama")
        .env("PLIMSOLL_THREADS", "2")
        .try_serve(&["--require-sandbox"])
    {
        Err(log) if log.contains("this kernel cannot forbid") => {
            return crate::skipped(&format!("the sandbox: {log}"));
        }
        other => other.unwrap(),
    };
    assert_eq!((status(&server, "any"), metric(&server, "plimsoll_sandboxed", "")), (200, 1.0));
    let process = format!("/proc/{}", server.child.id());
    let tasks = fs::read_dir(format!("{process}/task")).unwrap();
    let all: Vec<_> =
        tasks.flat_map(|task| fs::read_to_string(task.unwrap().path().join("status"))).collect();
    assert!(
        all.len() >= 4
            && all.iter().all(|it| it.contains("Seccomp:\t2") && it.contains("NoNewPrivs:\t1"))
    );
    let limits = fs::read_to_string(format!("{process}/limits")).unwrap();
    let core = limits.lines().find(|line| line.contains("core file")).unwrap();
    assert_eq!(core.split_whitespace().filter(|word| *word == "0").count(), 2);

    let open = Fixture::cpu("llama").serve(&["--no-sandbox"]);
    assert_eq!(metric(&open, "plimsoll_sandboxed", ""), 0.0);
    assert_eq!(metric(&open, "plimsoll_sandbox_failing", ""), 1.0);
    assert!(open.log().contains("does not forbid outbound connections"));
}
