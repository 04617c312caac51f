//! `keys new` and `keys check`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use clap::Subcommand;
use plimsoll_tenancy::keys::{self, Key, Keys};
use serde_json::json;

use crate::print;

#[derive(Subcommand)]
pub enum Command {
    /// Make a secret, which goes to standard error, and print the keys file's line for it
    New {
        tenant: String,
        /// Options for the line, such as tokens_per_minute=60000
        #[arg(value_name = "NAME=VALUE")]
        options: Vec<String>,
        /// Print both the secret and the line as JSON
        #[arg(long)]
        json: bool,
    },
    /// Report every mistake in a keys file, and each tenant's limits
    Check {
        file: PathBuf,
        /// Fail on warnings too
        #[arg(long)]
        strict: bool,
    },
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::New { tenant, options, json } => new(tenant, options, *json),
        Command::Check { file, strict } => check(file, *strict),
    }
}

/// Only the line goes to standard output, so that `>> FILE` never stores the secret.
fn new(tenant: &str, options: &[String], as_json: bool) -> Result<()> {
    let (secret, line) = keys::generate(tenant, options).map_err(|why| anyhow!(why))?;
    warn("the new key", &Keys::parse(format!("{line}\n").as_bytes())?);
    if as_json {
        return print(&json!({"secret": secret, "line": line}).to_string());
    }
    eprintln!("The secret, which is stored nowhere: {secret}");
    print(&line)
}

fn check(path: &Path, is_strict: bool) -> Result<()> {
    let (file, name) = (plimsoll_tenancy::read_file(path)?, path.display());
    let Ok(keys) = Keys::parse(&file) else {
        keys::mistakes(&file).iter().for_each(|mistake| eprintln!("error: {name}: {mistake}"));
        bail!("{name}: a server would refuse it");
    };
    let mut is_doubtful = warn(&name, &keys);
    if keys.count() == 0 {
        eprintln!("warning: {name}: it has no keys: it revokes all, and no server starts with it");
        is_doubtful = true;
    }
    let mut tenants = BTreeMap::<&str, Vec<&Key>>::new();
    keys.all().for_each(|key| tenants.entry(&key.tenant.name).or_default().push(key));
    for (tenant, keys) in &tenants {
        print(&format!("{tenant}: {}", describe(keys)))?;
    }
    ensure!(!(is_strict && is_doubtful), "{name}: it has warnings, and --strict is set");
    print(&format!("{name}: ok"))
}

/// Says whether there were any warnings.
fn warn(name: impl Display, keys: &Keys) -> bool {
    keys.warnings().iter().for_each(|warning| eprintln!("warning: {name}: {warning}"));
    !keys.warnings().is_empty()
}

/// One tenant's keys, and the limits that they leave in force.
fn describe(keys: &[&Key]) -> String {
    let (limits, terms) = (keys[0].tenant.limits, keys[0].terms);
    let figures = [
        limits.running.map(|it| format!("running={it}")),
        limits.queued.map(|it| format!("queued={it}")),
        limits.kv_share.map(|it| format!("kv_share={}%", it.0 as f64 / 100.0)),
        terms.tokens_per_minute.map(|it| format!("tokens_per_minute={it}")),
        terms.requests_per_minute.map(|it| format!("requests_per_minute={it}")),
        terms.weight.map(|it| format!("weight={it}")),
        keys.iter().filter_map(|key| key.expires).min().map(|it| format!("first expiry {it}")),
    ];
    let count = format!("{} key{}", keys.len(), if keys.len() == 1 { "" } else { "s" });
    Vec::from_iter([count].into_iter().chain(figures.into_iter().flatten())).join(", ")
}
