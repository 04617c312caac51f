//! The generated binary's command line.

mod bench;
pub(crate) mod flags;
mod generate;
mod selftest;
mod serve;
mod verify;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};
use plimsoll_checkpoint::Hub;

use crate::deployment::Deployment;
use crate::logging;
use crate::model::cores;

#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve the model over HTTP
    Serve(Box<serve::Args>),
    /// Stream one chat reply to the terminal
    Generate(generate::Args),
    /// Download the checkpoint into a folder, and print its digest
    Fetch { dir: PathBuf },
    /// Test a live deployment's isolation, as two of its tenants
    Verify(verify::Args),
    /// Print the memory plan that this binary was built from
    Plan {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Compare every kernel with its plain twin, and the allocations with the plan
    Selftest(selftest::Args),
    /// Time the engine, beside the hardware's limits
    Bench(bench::Args),
}

/// Runs the command that the process's arguments name.
pub fn main(deployment: &'static Deployment) -> ExitCode {
    let about = format!("The deployment `{}`, compiled by Plimsoll", deployment.name);
    let matches = command_line().name(deployment.name).about(about).get_matches();
    let _farewell = logging::Farewell;
    let outcome = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Serve(args) => serve::run(deployment, *args),
        Command::Generate(args) => generate::run(deployment, args),
        Command::Fetch { dir } => fetch(deployment, &dir),
        Command::Plan { json: true } => print(deployment.plan_json.trim_end()),
        Command::Plan { json: false } => print(deployment.plan_table.trim_end()),
        Command::Selftest(args) => selftest::run(deployment, &args),
        Command::Bench(args) => bench::run(deployment, &args),
        Command::Verify(args) => verify::run(deployment, &args),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_none_or(|io| io.kind() != io::ErrorKind::BrokenPipe) {
        logging::say(&format!("error: {error:#}"));
    }
    ExitCode::FAILURE
}

/// Every `--some-flag` is also `PLIMSOLL_SOME_FLAG`.
fn command_line() -> clap::Command {
    let with_variable = |flag: Arg| {
        let Some(long) = flag.get_long() else { return flag };
        let name = format!("PLIMSOLL_{}", long.to_uppercase().replace('-', "_"));
        let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
        let flag = flag.env(&*name.leak());
        if is_switch { flag.value_parser(BoolishValueParser::new()) } else { flag }
    };
    Command::command().mut_subcommands(|command| command.mut_args(with_variable))
}

fn fetch(deployment: &Deployment, dir: &Path) -> Result<()> {
    let (id, revision) = deployment.source.context("the spec names no source to fetch from")?;
    Hub::from_env().fetch(id, revision, dir)?;
    print(deployment.open(dir)?.digest(dir, cores())?)
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_is_an_environment_variable() {
        command_line().debug_assert();
        let all = command_line();
        let flags: Vec<_> = all.get_subcommands().flat_map(|it| it.get_opts()).collect();
        assert!(flags.iter().all(|flag| flag.get_env().is_some()));
        assert!(flags.iter().any(|flag| flag.get_env().unwrap() == "PLIMSOLL_DRAIN_TIMEOUT"));
    }
}
