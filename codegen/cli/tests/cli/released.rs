//! The specs and flags of release a8805ac.

use super::*;

const RELEASE: &str = "tests/released/a8805ac";

#[test]
fn every_spec_passes_and_every_deployment_is_among_those_compiled() {
    let shell = Shell::new();
    let compiled = shell.read("tests/released/specs.rs");
    for spec in shell.ok(&format!("ls {RELEASE}/specs/*/deployment.plim")).lines() {
        let found = json(&shell.ok(&format!("plimsoll check {spec} --json")));
        let names = found["deployments"].as_array().unwrap();
        let (_, listed) = compiled.split_once(spec.trim_start_matches("tests")).expect(spec);
        let listed = listed.split(')').next().unwrap();
        assert!(!names.is_empty() && names.iter().all(|name| listed.contains(&name.to_string())));
    }
}

#[test]
fn every_flag_remains() {
    let shell = Shell::new();
    let flags = shell.read(&format!("{RELEASE}/flags.txt"));
    let flags: Vec<_> = flags.lines().filter(|line| line.starts_with("plimsoll ")).collect();
    assert_eq!(flags.len(), 18);
    for line in flags {
        let (command, flag) = line.rsplit_once(' ').unwrap();
        let help = shell.ok(&format!("{command} --help"));
        assert!(help.lines().any(|line| line.split_whitespace().next() == Some(flag)), "{line}");
    }
}
