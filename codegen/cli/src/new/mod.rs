//! `plimsoll new`: a crate that serves one model.

mod deployment;
mod origin;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::deployment::{Gpus, Writer};
use self::origin::Origin;
use crate::import::{Place, Source};
use crate::print;

/// Leaves room for a suffix within a spec's and Kubernetes' 63 characters.
const MAX_NAME: usize = 48;

/// Names that Cargo keeps for its own folders, or that would hide a crate that the code needs.
const TAKEN: &[&str] = &["build", "core", "deps", "examples", "incremental", "plimsoll", "std"];

#[derive(Args)]
pub struct Options {
    /// The folder to make; the crate, the binary and the model take its name
    dir: PathBuf,
    /// A hub id (OWNER/NAME or OWNER/NAME@REVISION), a checkpoint folder or a config.json
    #[arg(long, value_name = "SOURCE")]
    model: String,
    /// cpu, a card such as h100, or several such as 'h200 * 8'
    #[arg(long, value_name = "CARD", default_value = "cpu")]
    device: String,
    /// The copy of Plimsoll to depend on [default: where this command came from]
    #[arg(long, value_name = "PATH_OR_GIT_URL")]
    plimsoll: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let dir = &options.dir;
    let name = &crate_name(dir)?;
    let gpus = Gpus::parse(&options.device)?;
    let origin = options.plimsoll.as_deref().map_or_else(Origin::own, Origin::given)?;
    let source = Source::find(&options.model)?;
    let model = source.spec(name)?;
    let (deployment, plan) = Writer { name, model: &model }.write(gpus)?;

    let mut files = vec![
        ("Cargo.toml", manifest(name, gpus.is_some(), &origin)?),
        ("src/main.rs", "plimsoll::main!(\"deployment.plim\");\n".into()),
        ("model.plim", model),
        ("deployment.plim", deployment),
    ];
    for (path, _) in &files {
        let path = dir.join(path);
        ensure!(
            path.symlink_metadata().is_err(),
            "{} exists, so nothing was written",
            path.display()
        );
    }
    let extras = [(".gitignore", Some("/target\n".into())), ("Cargo.lock", origin.lock_file())];
    let extras = extras.into_iter().filter(|(path, _)| dir.join(path).symlink_metadata().is_err());
    files.extend(extras.filter_map(|(path, text)| Some((path, text?))));
    fs::create_dir_all(dir.join("src"))
        .with_context(|| format!("cannot make {}", dir.display()))?;
    for (path, text) in files {
        let path = dir.join(path);
        (File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes())))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }

    let target = &plan.workers[0].target;
    let weights = match &source.place {
        Place::Hub(_) => String::new(),
        Place::Folder(folder) => format!(" --weights {}", shell_word(folder)),
    };
    print(&format!(
        "Made {name}, with a window of {} tokens on {} × {}. Next:\n\n  cd {}\n  \
         cargo run --release -- generate \"Hello\"{weights}\n  cargo run --release -- serve{weights}",
        target.context.0,
        target.devices,
        target.device_name,
        shell_word(dir),
    ))
}

fn crate_name(dir: &Path) -> Result<String> {
    // `.` and `..` have a name only once they are resolved.
    let named = if dir.file_name().is_some() { dir.into() } else { fs::canonicalize(dir)? };
    let name = named.file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|found| found.is_ascii_alphanumeric() || "-_".contains(found))
            && name.len() <= MAX_NAME,
        "{name:?} cannot name a crate: use at most {MAX_NAME} letters, digits, `-` and `_`, \
         starting with a letter"
    );
    ensure!(!TAKEN.contains(&&*name), "{name:?} cannot name a crate: the build uses that name");
    Ok(name.into())
}

fn manifest(name: &str, on_gpus: bool, origin: &Origin) -> Result<String> {
    let default = if on_gpus { "default = [\"cuda\"]\n" } else { "" };
    Ok(format!(
        "[package]\nname = \"{name}\"\nversion = \"0.1.0\"\nedition = \"2024\"\n\
         rust-version = \"{}\"\npublish = false\n\n\
         [features]\n{default}cuda = [\"plimsoll/cuda\"]\n\n{}\n{}",
        env!("CARGO_PKG_RUST_VERSION"),
        origin.dependencies()?,
        include_str!("profiles.toml"),
    ))
}

/// `path` as a shell reads it back.
fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|found| found.is_ascii_alphanumeric() || "/._-".contains(found)) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
