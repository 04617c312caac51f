//! The log and the audit log, when their destinations hang, fill up or are taken away.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::thread;

use serde_json::Value;

use crate::harness::{Fixture, Server, noise};
use crate::operator::*;

/// A server whose process has this hard limit.
pub fn limited(resource: u32, most: u64, arguments: &[&str]) -> Server {
    let mut command = Fixture::cpu("llama").serving(arguments);
    limit(&mut command, resource, most);
    Server::start(command).unwrap()
}

fn count(records: &[Value], event: &str) -> usize {
    records.iter().filter(|record| record["event"] == event).count()
}

/// A request whose tenant is not cleared afterwards, so that the records can be counted.
fn leave_a_page(server: &Server) {
    server.client.answer(&noise(1, 17), 1);
}

/// Stops the server, and gives the number of records that its log says were lost.
fn stop(server: &mut Server) -> usize {
    signal(server, libc::SIGTERM);
    exits_cleanly(server);
    let lines = json_lines(&server.log());
    let losses = lines.iter().filter(|line| line["level"] == "ERROR");
    losses.filter_map(|line| line["lost"].as_u64()).sum::<u64>() as usize
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_requests_nor_the_stop() {
    let (mut server, log) = Server::unheard(Fixture::cpu("llama").serving(&[]));
    // Twice what a pipe holds.
    for _ in 0..800 {
        assert_eq!(server.client.get("/none").0, 404);
    }
    assert_eq!((status(&server, "any"), server.client.get("/health").0), (200, 200));
    signal(&server, libc::SIGTERM);
    eventually("the server exited", || server.child.try_wait().unwrap().is_some());
    assert!(server.child.wait().unwrap().success());
    assert!(log.count() < 800, "the pipe never filled");
}

#[test]
fn an_audit_log_that_nobody_reads_refuses_requests_until_somebody_does() {
    let dir = Folder::new();
    let pipe = dir.path("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let ends = File::options().read(true).write(true).open(&pipe).unwrap();
    let mut server = Fixture::cpu("llama").serve(&["--audit-log", &pipe]);
    let reader = File::open(&pipe).unwrap();
    drop(ends);
    let served = (0..).take_while(|_| status(&server, "any") == 200).count();
    assert!(server.client.get("/health").1.contains("audit_log"));
    assert_eq!(server.client.get("/live").0, 200);

    let read = thread::spawn(|| std::io::read_to_string(reader).unwrap());
    eventually("it recovered", || server.client.get("/health").0 == 200);
    assert_eq!((status(&server, "any"), stop(&mut server)), (200, 0));
    let records = json_lines(&read.join().unwrap());
    let answered = records.iter().filter(|record| record["outcome"] == "length");
    assert_eq!((answered.count(), count(&records, "gap")), (served + 1, 1));
    assert_eq!(count(&records, "admit"), count(&records, "end"));
}

#[test]
fn records_that_a_stuck_or_limited_audit_log_never_takes_are_counted_at_the_stop() {
    let dir = Folder::new();
    let audit = dir.path("log/audit");
    for (path, requests) in [(&*audit, 17), ("-", 200)] {
        let flags = ["--audit-log", path, "--audit-on-error", "continue"];
        let mut server = match path {
            "-" => {
                let mut command = Fixture::cpu("llama").serving(&flags);
                command.stdout(Stdio::piped());
                Server::start(command).unwrap()
            }
            _ => limited(libc::RLIMIT_FSIZE as _, 1_783, &flags),
        };
        (0..requests).for_each(|_| leave_a_page(&server));
        let lost = stop(&mut server);
        let written = match server.child.stdout.take() {
            Some(pipe) => std::io::read_to_string(pipe),
            None => fs::read_to_string(path),
        };
        assert!(lost > 0, "{path} took every record");
        // With a start, a canary and a stop.
        assert_eq!(json_lines(&written.unwrap()).len() + lost, 2 * requests + 3, "{path}");
    }
}

#[test]
fn records_that_wait_for_a_moved_folder_follow_it_at_the_stop() {
    let dir = Folder::new();
    let flags = ["--audit-log", &dir.path("log/audit"), "--audit-on-error", "continue"];
    let mut server = Fixture::cpu("llama").serve(&flags);
    fs::rename(dir.path("log"), dir.path("away")).unwrap();
    (0..3).for_each(|_| assert_eq!(status(&server, "any"), 200));
    assert_eq!(stop(&mut server), 0);
    let records = json_lines(&fs::read_to_string(dir.path("away/audit")).unwrap());
    assert_eq!(["admit", "end", "gap"].map(|event| count(&records, event)), [3, 3, 1]);
}

#[test]
fn a_new_folder_mends_the_audit_log_or_fails_live_where_the_sandbox_forbids_it() {
    for flags in [&["--no-sandbox"][..], &[]] {
        let dir = Folder::new();
        let audit = dir.path("log/audit");
        let server = Fixture::cpu("llama").serve(&[&["--audit-log", &audit], flags].concat());
        leave_a_page(&server);
        fs::rename(dir.path("log"), dir.path("away")).unwrap();
        fs::remove_dir_all(dir.path("away")).unwrap();
        assert_eq!((status(&server, "any"), server.client.get("/live").0), (503, 200));

        fs::create_dir(dir.path("log")).unwrap();
        if server.client.get("/version").1.contains(r#""no_writes":true"#) {
            eventually("it asked for a restart", || server.client.get("/live").0 == 503);
        } else {
            eventually("it recovered", || server.client.get("/health").0 == 200);
            let gap = &json_lines(&fs::read_to_string(audit).unwrap())[0];
            assert!(gap["refused"] == 1 && gap["removed"] == 4, "{gap}");
        }
    }
}

#[test]
fn connections_never_take_the_descriptors_that_the_audit_log_and_the_keys_need() {
    let dir = Folder::new();
    let (audit, keys) = (dir.path("log/audit"), dir.replace("keys/keys", "ann one\n"));
    let flags = ["--audit-log", &audit, "--keys", &keys, "--header-timeout", "1h"];
    let server = limited(libc::RLIMIT_NOFILE as _, 100, &flags);
    assert!(server.log().contains("lowers --max-connections"));
    let mut idle: Vec<TcpStream> = (0..120).map(|_| raw(&server, "")).collect();
    assert_eq!(rest(idle.remove(0)), "");

    fs::rename(&audit, dir.path("log/audit.1")).unwrap();
    dir.replace("keys/keys", "ann two\n");
    eventually("the log was made again", || fs::exists(&audit).unwrap());
    eventually("the keys were read", || server.log().contains(r#""reloaded""#));
    assert!(!server.log().contains("Too many open files"));
}
