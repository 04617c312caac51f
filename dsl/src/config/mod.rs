//! The one reading of a checkpoint's `config.json`: as the language's blocks.
//!
//! `import` writes those blocks out, and start-up compares them with its spec's. To teach both a
//! key or a block, add it to `reading`; to teach them a family, add it to `families`.

mod block;
mod families;
mod file;
mod missing;
mod quantisation;
mod reading;
mod said;

pub(crate) use self::block::{Argument, Block};
pub(crate) use self::families::{Family, Naming};
pub(crate) use self::file::Config;
pub use self::file::MAX_CONFIG_BYTES;
pub(crate) use self::quantisation::Declared;
pub use self::quantisation::Files;
pub(crate) use self::reading::Blocks;
use crate::model::Model;

/// The most lines that one error lists.
const MAX_LINES: usize = 20;

/// Why a `config.json` gives no spec, or does not go with one.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("config.json cannot be read: {0}")]
    Unreadable(String),
    #[error("the architecture `{found}` is not supported: {reason}")]
    Architecture { found: String, reason: String },
    #[error("config.json does not describe a supported model:{}", listed(.0))]
    Unsupported(Vec<String>),
    #[error("the checkpoint differs from the spec:{}", listed(.0))]
    Differs(Vec<String>),
}

/// Fails, with every difference, unless `files` describe `model`. It may be of any family.
pub fn check<'a>(files: impl Into<Files<'a>>, model: &Model) -> Result<(), ConfigError> {
    let files = files.into();
    let config = Config::parse(files.config)?;
    let family = Family::of(&config).unwrap_or_else(|_| Family::resembling(model));
    let blocks = Blocks::read(&family.view(&config), &family, model.layers.len());
    let differences =
        [blocks.differences(model), Declared::read(files)?.differences(model)].concat();
    if differences.is_empty() { Ok(()) } else { Err(ConfigError::Differs(differences)) }
}

/// Each line once: like layers repeat each other's.
fn listed(lines: &[String]) -> String {
    let mut seen = std::collections::BTreeSet::new();
    let lines: Vec<_> = lines.iter().filter(|line| seen.insert(*line)).collect();
    let shown = lines.iter().take(MAX_LINES).map(|line| format!("\n  {line}"));
    let more =
        (lines.len() > MAX_LINES).then(|| format!("\n  and {} more", lines.len() - MAX_LINES));
    shown.chain(more).collect()
}
