//! The `plimsoll` command.

mod audit;
mod import;
mod k8s;
mod keys;
mod lsp;
mod new;
mod spec;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, value_parser};
use plimsoll_dsl::Diagnostics;

/// Check, plan, format and import Plimsoll specs.
#[derive(Parser)]
#[command(name = "plimsoll", version)]
enum Command {
    /// Report every error and warning in a spec's models and deployments, offline
    Check {
        spec: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the memory budget of each device
    Plan {
        #[command(flatten)]
        deployment: Choice,
        /// The length of a sequence, for how many fit and the bound on speed [default: 4096, or the context]
        #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u64).range(1..))]
        length: Option<u64>,
        /// Print exact byte figures as JSON
        #[arg(long)]
        json: bool,
    },
    /// Rewrite specs in the canonical form, keeping comments
    Fmt {
        /// Change nothing, and fail if a file would change
        #[arg(long)]
        check: bool,
        #[arg(required = true)]
        specs: Vec<PathBuf>,
    },
    /// Be an editor's language server, on standard input and output
    Lsp {
        /// Some editors always pass this
        #[arg(long, hide = true)]
        stdio: bool,
    },
    /// Print a model's spec
    Import {
        /// A hub id (OWNER/NAME or OWNER/NAME@REVISION), a checkpoint folder or a config.json
        source: String,
        /// The model's name [default: the repository's or the folder's]
        #[arg(long)]
        name: Option<String>,
    },
    /// Make a crate that serves a model
    New(new::Options),
    /// Make and check tenants' keys
    #[command(subcommand)]
    Keys(keys::Command),
    /// Print what the compiler generates
    #[command(subcommand)]
    Emit(Emit),
    /// Read workers' audit logs
    #[command(subcommand)]
    Audit(audit::Command),
}

#[derive(Subcommand)]
enum Emit {
    /// The Rust that the macro expands to
    Rust(Choice),
    /// The CUDA C++ of a GPU deployment
    Cuda(Choice),
    /// Kubernetes manifests for the workers and their gateway
    K8s(Box<k8s::Options>),
    /// Prometheus's alerting rules for any deployment
    Alerts(k8s::alerts::Options),
}

/// One deployment of a spec.
#[derive(Args)]
struct Choice {
    spec: PathBuf,
    /// Which deployment, if the file has several
    #[arg(long, value_name = "NAME")]
    deployment: Option<String>,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Check { spec, json: false } => spec::check(&spec),
        Command::Check { spec, json: true } => spec::check_as_json(&spec),
        Command::Plan { deployment, length, json } => spec::plan(&deployment, length, json),
        Command::Fmt { check, specs } => spec::format(&specs, check),
        Command::Lsp { stdio: _ } => lsp::run(),
        Command::Import { source, name } => import::run(&source, name.as_deref()),
        Command::New(options) => new::run(&options),
        Command::Keys(command) => keys::run(&command),
        Command::Emit(Emit::Rust(deployment)) => spec::emit_rust(&deployment),
        Command::Emit(Emit::Cuda(deployment)) => spec::emit_cuda(&deployment),
        Command::Emit(Emit::K8s(options)) => k8s::run(&options),
        Command::Emit(Emit::Alerts(options)) => k8s::alerts::run(&options),
        Command::Audit(question) => audit::run(&question),
    };
    outcome.inspect_err(complain).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn complain(error: &anyhow::Error) {
    error.downcast_ref().map_or_else(|| eprintln!("error: {error:#}"), show)
}

fn show(found: &Diagnostics) {
    let wants_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let is_coloured = wants_colour && io::stderr().is_terminal();
    eprintln!("{}", if is_coloured { found.coloured() } else { found.to_string() });
}

/// Writes `text` as whole lines. A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{}", text.trim_end_matches('\n')) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
