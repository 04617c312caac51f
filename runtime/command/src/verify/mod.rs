//! `verify`: tests a live deployment's isolation from outside, as two of its tenants.
//!
//! It may be talking to a gateway, so it sends only text, which it sizes with its own tokenizer.

mod checks;
mod client;
mod prompts;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use plimsoll_capacity::{share_of, tokens_in};
use plimsoll_checkpoint::Hub;
use plimsoll_engine::Tenant;
use plimsoll_server::commands::print;
use plimsoll_server::deployment::{Deployment, Workers};
use plimsoll_tenancy::{keys, read_file};
use plimsoll_text::{Options, Text};
use serde_json::json;

use checks::Trial;
use client::Client;
use prompts::Writer;

#[derive(clap::Args)]
pub struct Args {
    /// The server or its gateway, such as https://llm.example.com
    url: String,
    /// A keys file with the plain secrets of two tenants
    #[arg(long, value_name = "FILE")]
    keys: PathBuf,
    /// A folder with the model's tokenizer [default: the spec's source; no weights are fetched]
    #[arg(long, value_name = "DIR")]
    weights: Option<PathBuf>,
    /// The name to ask for [default: one that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// PEM certificates to trust in place of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(deployment: &Deployment, args: &Args) -> Result<()> {
    let mut tenants =
        keys::secrets(&read_file(&args.keys)?).context(args.keys.display().to_string())?;
    tenants.sort_by_key(|(tenant, _)| std::cmp::Reverse(window(deployment, tenant)));
    let [(planter, planter_key), (reader, reader_key), ..] = &tenants[..] else {
        bail!("{} needs the secrets of two tenants, not written as `sha256:`", args.keys.display());
    };
    let dir = match (&args.weights, deployment.source) {
        (None, Some((id, revision))) => Hub::from_env().without_weights(id, revision)?,
        (given, _) => deployment.locate(given.as_deref())?,
    };
    let text = Text::load(&dir, &Options { chat_template: None, redact: deployment.redact })?;
    let anonymous = Client::connect(
        &args.url,
        args.ca.as_deref(),
        args.model.as_deref(),
        deployment.served_as,
    )?;

    let window = window(deployment, reader);
    let trial = Trial {
        writer: Writer::new(&text)?,
        planter: anonymous.with_key(planter_key.clone()),
        reader: anonymous.with_key(reader_key.clone()),
        anonymous,
        window,
    };
    if !args.json {
        let (planter, reader) = (&planter.name, &reader.name);
        print(format!(
            "{planter} plants marked text and {reader} checks, in a window of {window} tokens"
        ))?;
    }
    let (mut findings, mut failures) = (Vec::new(), 0);
    trial.run(&mut |name, outcome| {
        let reason = outcome.err().map(|error| format!("{error:#}"));
        failures += usize::from(reason.is_some());
        findings.push(json!({"name": name, "passed": reason.is_none(), "reason": reason}));
        // The verdict is the exit status, even if nobody reads the report.
        _ = match reason {
            _ if args.json => Ok(()),
            None => print(format!("ok      {name}")),
            Some(reason) => print(format!("FAILED  {name}: {reason}")),
        };
    })?;
    if args.json {
        let tenants = [&*planter.name, &*reader.name];
        print(
            json!({"passed": failures == 0, "window": window, "tenants": tenants, "checks": findings}),
        )?;
    }
    ensure!(failures == 0, "{failures} of {} checks failed", findings.len());
    Ok(())
}

/// The plan's context, unless this tenant's keys lower its share of a pool below that.
fn window(deployment: &Deployment, tenant: &Tenant) -> usize {
    let workers = match deployment.workers {
        Workers::Single(worker) => [worker, worker],
        Workers::Split { prefill, decode, .. } => [prefill, decode],
    };
    let [first, second] = workers.map(|worker| {
        let capacity = &worker.capacity;
        let share = tenant.limits.kv_share.map(|share| share_of(capacity.pool(), share));
        tokens_in(share.unwrap_or(capacity.pool()), capacity.page()).min(capacity.context())
    });
    first.min(second).0 as usize
}
