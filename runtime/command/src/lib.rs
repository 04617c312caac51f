//! The generated binary's command line: the server's commands, and two that are its clients.

mod bench;
mod verify;

use std::process::ExitCode;
use std::{env, io};

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};
use plimsoll_server::deployment::Deployment;
use plimsoll_server::{commands, logging};

#[derive(Parser)]
#[command(version)]
enum Command {
    #[command(flatten)]
    Server(commands::Command),
    /// Test a live deployment's isolation, as two of its tenants
    Verify(verify::Args),
    /// Time the engine, beside the hardware's limits
    Bench(bench::Args),
}

/// Runs the command that the process's arguments name.
pub fn main(deployment: &'static Deployment) -> ExitCode {
    let about = format!("The deployment `{}`, compiled by Plimsoll", deployment.name);
    let matches = command_line().name(deployment.name).about(about).get_matches();
    let _farewell = logging::Farewell;
    let outcome = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Server(command) => command.run(deployment),
        Command::Bench(args) => bench::run(deployment, &args),
        Command::Verify(args) => verify::run(deployment, &args),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_none_or(|io| io.kind() != io::ErrorKind::BrokenPipe) {
        logging::say(&format!("error: {error:#}"));
    }
    ExitCode::FAILURE
}

/// Every `--some-flag` is also `PLIMSOLL_SOME_FLAG`, unless that is empty.
fn command_line() -> clap::Command {
    let with_variable = |flag: Arg| {
        let Some(long) = flag.get_long() else { return flag };
        let name = format!("PLIMSOLL_{}", long.to_uppercase().replace('-', "_"));
        if env::var_os(&name).is_some_and(|value| value.is_empty()) {
            return flag;
        }
        let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
        let flag = flag.env(&*name.leak());
        if is_switch { flag.value_parser(BoolishValueParser::new()) } else { flag }
    };
    Command::command().mut_subcommands(|command| command.mut_args(with_variable))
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
