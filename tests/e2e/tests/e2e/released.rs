//! What users wrote and stored with release a8805ac still works.

use std::fs;
use std::process::Command;

use crate::harness::{Fixture, tests_path};
use crate::operator::{Folder, eventually, request_records, status};

fn released(name: &str) -> String {
    fs::read_to_string(tests_path("released/a8805ac").join(name)).unwrap()
}

#[test]
fn the_program_runs_unchanged() {
    let mut program = Command::new(env!("CARGO_BIN_EXE_released-program"));
    let output = program.arg(tests_path("reference/llama")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_flag_and_its_variable_remain() {
    let flags = released("flags.txt");
    let flags: Vec<_> = flags.lines().filter_map(|line| line.strip_prefix("server ")).collect();
    assert_eq!(flags.len(), 61);
    for line in flags {
        let (command, flag) = line.split_once(" --").unwrap();
        let help = Fixture::cpu("llama").command().args([command, "--help"]).output().unwrap();
        let help = String::from_utf8(help.stdout).unwrap();
        let is_listed = |line: &str| line.split_whitespace().next() == Some(&format!("--{flag}"));
        let variable = format!("PLIMSOLL_{}=", flag.to_uppercase().replace('-', "_"));
        assert!(help.lines().any(is_listed) && help.contains(&variable), "{line}:\n{help}");
    }
}

#[test]
fn a_server_takes_the_keys_adds_to_the_audit_log_and_has_every_metric() {
    let (folder, before) = (Folder::new(), released("audit.jsonl"));
    let keys = folder.replace("keys/file", released("keys"));
    let audit = folder.replace("audit/file", &before);
    let server = Fixture::cpu("llama").serve(&["--keys", &keys, "--audit-log", &audit]);
    let statuses = ["first-secret-0123456789", "short", "wrong"].map(|key| status(&server, key));
    assert_eq!(statuses, [200, 200, 401]);
    // The gap between tokens needs a second one.
    server.client.with_key("short").answer(&[20], 2);

    let added = || fs::read_to_string(&audit).unwrap().strip_prefix(&before).unwrap().to_owned();
    eventually("three requests were audited", || added().matches("outcome").count() == 3);
    let records = request_records(&audit);
    for record in &records[before.lines().count()..] {
        let old = records.iter().find(|old| old["event"] == record["event"]).unwrap();
        let has_every_field = old.as_object().unwrap().keys().all(|key| !record[key].is_null());
        assert!(has_every_field && record["v"] == 1, "{record}");
    }

    let (_, metrics) = server.client.get("/metrics");
    for name in released("metrics.txt").lines() {
        assert!(metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
    }
}
