//! Where a new crate gets Plimsoll from. The project is in no registry.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

/// Where this command's source lay when it was built.
const BUILT_IN: &str = env!("CARGO_MANIFEST_DIR");
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Packages that a model crate does not depend on. Cargo warns of a patch that nothing uses.
const UNUSED: &[&str] = &[
    "plimsoll-cli",
    "plimsoll-compile-fail",
    "plimsoll-e2e",
    "plimsoll-faults",
    "plimsoll-fixtures",
];

pub enum Origin {
    Git {
        url: String,
        commit: Option<String>,
    },
    /// The root of a checkout.
    Checkout(PathBuf),
    /// A folder of unpacked `cargo package` archives.
    Packages(PathBuf),
}

impl Origin {
    /// A path, or a Git URL that may end in `#COMMIT`.
    pub fn given(place: &str) -> Result<Origin> {
        if place.contains("://") {
            return Ok(Origin::git(place));
        }
        if let Some(rest) = place.strip_prefix("git@") {
            return Ok(Origin::git(&format!("ssh://git@{}", rest.replacen(':', "/", 1))));
        }
        let path = fs::canonicalize(place).with_context(|| format!("cannot find {place}"))?;
        Origin::around(&path, 1).with_context(|| format!("{place} is not a copy of Plimsoll"))
    }

    /// Where the running command came from.
    pub fn own() -> Result<Origin> {
        let record = env::current_exe().ok().and_then(|command| {
            fs::read_to_string(command.parent()?.with_file_name(".crates.toml")).ok()
        });
        (record.and_then(|record| Origin::installed(&record, BUILT_IN)))
            .or_else(|| Origin::around(Path::new(BUILT_IN), 2))
            .with_context(|| {
                format!("this command was built in {BUILT_IN}, which is gone: give --plimsoll")
            })
    }

    /// The Git source in `cargo install`'s record, if that is where `built_in` was checked out from.
    fn installed(record: &str, built_in: &str) -> Option<Origin> {
        let (_, source) = record.split_once(&format!("\"plimsoll-cli {VERSION} (git+"))?;
        let (source, _) = source.split_once(")\"")?;
        let (_, commit) = source.rsplit_once('#')?;
        built_in.contains(commit.get(..7)?).then(|| Origin::git(source))
    }

    fn git(source: &str) -> Origin {
        let source = source.strip_prefix("git+").unwrap_or(source);
        match source.rsplit_once('#') {
            // A commit makes the branch or the tag in a query redundant.
            Some((url, commit)) => Origin::Git {
                url: url.split_once('?').map_or(url, |(url, _)| url).into(),
                commit: Some(commit.into()),
            },
            None => Origin::Git { url: source.into(), commit: None },
        }
    }

    /// The copy at `path`, or at most `levels` above it.
    fn around(path: &Path, levels: usize) -> Option<Origin> {
        path.ancestors().take(levels + 1).find_map(|folder| {
            let has = |inner: &str| folder.join(inner).join("Cargo.toml").is_file();
            let checkout = has("runtime/capacity").then(|| Origin::Checkout(folder.into()));
            checkout
                .or(has(&format!("plimsoll-{VERSION}")).then(|| Origin::Packages(folder.into())))
        })
    }

    /// The end of a manifest: the `[dependencies]` table, and any patches that it needs.
    pub fn dependencies(&self) -> Result<String> {
        let source = match self {
            Origin::Git { url, commit: None } => format!("{{ git = {} }}", toml(url)),
            Origin::Git { url, commit: Some(commit) } => {
                format!("{{ git = {}, rev = {} }}", toml(url), toml(commit))
            }
            Origin::Checkout(root) => path_source(&root.join("runtime"))?,
            Origin::Packages(folder) => {
                let mut patches = Vec::new();
                for entry in fs::read_dir(folder)? {
                    let (entry, suffix) = (entry?, format!("-{VERSION}"));
                    let name = entry.file_name().to_string_lossy().into_owned();
                    let library =
                        |name: &&str| name.starts_with("plimsoll") && !UNUSED.contains(name);
                    if let Some(name) = name.strip_suffix(&suffix).filter(library) {
                        patches.push(format!("{name} = {}", path_source(&entry.path())?));
                    }
                }
                patches.sort();
                format!("\"={VERSION}\"\n\n[patch.crates-io]\n{}", patches.join("\n"))
            }
        };
        Ok(format!("[dependencies]\nplimsoll = {source}\n"))
    }

    /// The versions that this copy was tested with, for the new crate to start from.
    pub fn lock_file(&self) -> Option<String> {
        let root = match self {
            Origin::Checkout(root) => root.as_path(),
            Origin::Git { commit: Some(commit), .. } if BUILT_IN.contains(commit.get(..7)?) => {
                Path::new(BUILT_IN).ancestors().nth(2)?
            }
            Origin::Git { .. } | Origin::Packages(_) => return None,
        };
        fs::read_to_string(root.join("Cargo.lock")).ok()
    }
}

fn path_source(path: &Path) -> Result<String> {
    let text = path.to_str().with_context(|| format!("Cargo cannot name {}", path.display()))?;
    Ok(format!("{{ path = {} }}", toml(text)))
}

/// TOML reads a JSON string as the same text.
fn toml(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_git_install_is_pinned_to_its_own_commit() {
        let record = format!(
            "[v1]\n\"plimsoll-cli {VERSION} (git+file:///src/p?branch=b#0123456789)\" = [\"plimsoll\"]"
        );
        let origin = Origin::installed(&record, "/cargo/git/checkouts/p-1/0123456/codegen/cli");
        let manifest = origin.unwrap().dependencies().unwrap();
        assert!(
            manifest.contains(r#"{ git = "file:///src/p", rev = "0123456789" }"#),
            "{manifest}"
        );
        assert!(Origin::installed(&record, "/another/build/codegen/cli").is_none());
    }
}
