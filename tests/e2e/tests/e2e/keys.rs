//! The keys file of a running server: rotation, revocation, and lines that were not meant as keys.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::json;

use crate::harness::Fixture;
use crate::operator::*;

const SECRET: &str = "6f1c0e2b9d7a48c3a5e0b7d41c9f8e23";

#[test]
fn keys_rotate_in_the_sandbox_by_rename_by_link_and_on_sighup() {
    let dir = Folder::new();
    // As Kubernetes mounts a secret.
    dir.replace("mount/v1/keys", "ann one");
    dir.relink("mount/data", "v1");
    let server = Fixture::cpu("llama").serve(&["--keys", &dir.relink("mount/keys", "data/keys")]);
    let becomes = |new, old| {
        eventually("the new key worked", || status(&server, new) == 200);
        assert_eq!(status(&server, old), 401);
    };
    dir.replace("mount/v2/keys", "ann two");
    dir.relink("mount/data", "v2");
    becomes("two", "one");
    dir.replace("mount/keys", "ann three");
    becomes("three", "two");

    dir.replace("mount/keys", "ann four\nbo");
    eventually("the log said why", || server.log().contains("line 2: a key is a tenant"));
    assert_eq!((status(&server, "three"), status(&server, "four")), (200, 401));
    assert_eq!(metric(&server, "plimsoll_reload_failing", "keys"), 1.0);
    // Only a signal makes it try the same content again.
    signal(&server, libc::SIGHUP);
    eventually("it tried again", || server.log().matches("not reloaded").count() == 2);

    dir.replace("mount/keys", "# ann three");
    eventually("the last key was revoked", || status(&server, "three") == 401);
    eventually("the alert cleared", || metric(&server, "plimsoll_reload_failing", "keys") == 0.0);
}

#[test]
fn a_key_is_revoked_while_its_file_never_rests() {
    for in_place in [false, true] {
        let (dir, is_done) = (Folder::new(), AtomicBool::new(false));
        let keys = dir.replace("keys/keys", "ann one\nbo two\n");
        let server = Fixture::cpu("llama").serve(&["--keys", &keys]);
        let rewrite = || {
            let mut longest = Duration::ZERO;
            for version in (0..100_000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let (text, began) = (format!("bo two\n# {version}\n"), Instant::now());
                match in_place {
                    true => fs::write(&keys, text).unwrap(),
                    false => drop(dir.replace("keys/keys", text)),
                }
                longest = longest.max(began.elapsed());
                thread::sleep(Duration::from_millis(3));
            }
            longest
        };
        let longest = thread::scope(|scope| {
            let writer = scope.spawn(rewrite);
            eventually("the key was revoked", || status(&server, "one") == 401);
            is_done.store(true, Ordering::Relaxed);
            writer.join().unwrap()
        });
        // A writer that a busy machine stops in mid-write leaves an empty file at rest, with no keys.
        if in_place && longest > Duration::from_millis(20) {
            eventually("the other key was back", || status(&server, "two") == 200);
        } else {
            assert_eq!(status(&server, "two"), 200);
        }
    }
}

#[test]
fn revoking_a_key_cancels_its_waiting_requests_and_no_others() {
    let dir = Folder::new();
    let (keys, audit) =
        (dir.replace("keys", "ann old running=1\nann new\n"), dir.path("log/audit"));
    let server = Fixture::cpu("llama").serve(&["--keys", &keys, "--audit-log", &audit]);
    let long = json!({"prompt": "a", "n": 128, "max_tokens": 1_000, "ignore_eos": true});
    let running = raw(&server, request("old", long));
    eventually("it ran", || metric(&server, "vllm:generation_tokens_total", "") > 0.0);
    let send = |key, stream| {
        raw(&server, request(key, json!({"prompt": "a", "max_tokens": 1, "stream": stream})))
    };
    let (plain, streamed, other) = (send("old", false), send("old", true), send("new", false));
    let whole = request("old", json!({"prompt": "a"}));
    let arriving = raw(&server, &whole[..whole.len() - 1]);
    eventually("all had arrived", || metric(&server, "plimsoll_http_in_flight", "") == 5.0);
    eventually("three waited", || request_records(&audit).len() == 4);

    dir.replace("keys", "ann new running=1\n");
    for reply in [plain, streamed, arriving].map(rest) {
        assert!(reply.starts_with("HTTP/1.1 401") && reply.contains("revoked"), "{reply}");
    }
    let cancelled = || fs::read_to_string(&audit).unwrap().matches("cancelled").count();
    eventually("two were recorded", || cancelled() == 2);
    // The gauge is zero for a moment between one choice and the next.
    eventually("the first ran on", || metric(&server, "vllm:num_requests_running", "") == 1.0);
    assert_eq!(cancelled(), 2);
    drop(running);
    assert!(rest(other).starts_with("HTTP/1.1 200"));
}

#[test]
fn a_doubtful_line_is_refused_or_warned_of_and_its_secret_is_never_logged() {
    let dir = Folder::new();
    let keys = dir.replace("keys", format!("Name Token\nann {SECRET}\n"));
    let server = Fixture::cpu("llama").serve(&["--keys", &keys]);
    assert!(server.log().contains("line 1: the secret could be guessed"));
    dir.replace("keys", format!("//bo {SECRET}0\n"));
    eventually("the log said why", || server.log().contains("only `#` starts a comment"));
    assert_eq!((status(&server, &format!("{SECRET}0")), status(&server, SECRET)), (401, 200));
    dir.replace("keys", format!("{SECRET} bo\n"));
    eventually("the swapped line was in force", || status(&server, "bo") == 200);
    eventually("its stand-in was logged", || server.log().contains(r#""tenant":"hidden:"#));
    assert!(server.log().contains("line 1: the tenant's name or `id=` may be a secret"));
    write!(fs::File::create(&keys).unwrap(), "ann {SECRET}\nbo {}", &SECRET[..17]).unwrap();
    eventually("the log warned", || server.log().contains("line 2: the file ends with no line"));

    let head = format!("GET /none HTTP/1.1\r\nx-request-id: {SECRET}\r\nconnection: close\r\n\r\n");
    assert!(rest(raw(&server, head)).starts_with("HTTP/1.1 401"));
    eventually("it was logged", || server.log().contains(r#""route":"none""#));
    assert!(!server.log().contains(&SECRET[..17]));
}
