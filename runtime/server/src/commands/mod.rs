//! The commands that load or serve the model.

pub mod flags;
mod generate;
mod selftest;
mod serve;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plimsoll_checkpoint::Hub;

use crate::deployment::Deployment;
use crate::model::cores;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve the model over HTTP
    Serve(Box<serve::Args>),
    /// Stream one chat reply to the terminal
    Generate(generate::Args),
    /// Download the checkpoint into a folder, and print its digest
    Fetch { dir: PathBuf },
    /// Print the memory plan that this binary was built from
    Plan {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Compare each op and a short pass with the plain evaluator, and the allocations with the plan
    Selftest(selftest::Args),
}

impl Command {
    pub fn run(self, deployment: &'static Deployment) -> Result<()> {
        match self {
            Command::Serve(args) => serve::run(deployment, *args),
            Command::Generate(args) => generate::run(deployment, args),
            Command::Fetch { dir } => fetch(deployment, &dir),
            Command::Plan { json: true } => print(deployment.plan_json.trim_end()),
            Command::Plan { json: false } => print(deployment.plan_table.trim_end()),
            Command::Selftest(args) => selftest::run(deployment, &args),
        }
    }
}

fn fetch(deployment: &Deployment, dir: &Path) -> Result<()> {
    let (id, revision) = deployment.source.context("the spec names no source to fetch from")?;
    Hub::from_env().fetch(id, revision, dir)?;
    print(deployment.open(dir)?.digest(dir, cores())?)
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}
