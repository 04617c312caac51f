//! Flags and kinds of value that several commands take.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use plimsoll_checkpoint::Weights;
use plimsoll_tenancy::Watched;
use plimsoll_tenancy::keys::Keys;
use tracing::level_filters::LevelFilter;

use crate::deployment::Deployment;
use crate::logging;
use crate::model::{LoadOptions, Role};

const MAX_THREADS: usize = 1_024;
const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3_600);

/// Which weights to load, and onto what.
#[derive(clap::Args)]
pub struct Load {
    /// A checkpoint folder [default: the spec's source, from the Hugging Face cache]
    #[arg(long, value_name = "DIR")]
    weights: Option<PathBuf>,
    /// Threads for the model [default: as many as the process may use]
    #[arg(long, value_name = "N", value_parser = threads)]
    threads: Option<NonZero<usize>>,
    /// Which worker of a split deployment this is
    #[arg(long)]
    role: Option<Role>,
}

impl Load {
    pub fn options(&self) -> LoadOptions {
        let Self { weights, threads, role } = self;
        LoadOptions {
            weights: weights.clone(),
            threads: *threads,
            role: *role,
            ..LoadOptions::default()
        }
    }
}

/// The same for commands that judge no answer, and so can do without a checkpoint.
#[derive(clap::Args)]
pub struct LoadOrInvent {
    #[command(flatten)]
    pub load: Load,
    /// Use seeded random weights in place of a checkpoint
    #[arg(long)]
    pub random_weights: bool,
}

impl LoadOrInvent {
    /// The weights, and their folder unless they are random.
    pub fn open(&self, deployment: &Deployment) -> Result<(Weights, Option<PathBuf>)> {
        if self.random_weights {
            return Ok((Weights::random(0), None));
        }
        let dir = deployment.locate(self.load.weights.as_deref())?;
        Ok((deployment.open(&dir)?, Some(dir)))
    }
}

/// The log of a command that prints a report, and so is quiet by default.
#[derive(clap::Args)]
pub struct QuietLog {
    /// off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "off")]
    log_level: LevelFilter,
}

impl QuietLog {
    pub fn start(&self) {
        logging::collect(self.log_level, logging::Format::Auto);
        logging::begin_writing();
    }
}

/// How steps are shared between streams and prompts.
#[derive(clap::Args)]
pub struct Pace {
    /// How many times slower other tenants' prompts may make a stream, or `off` [default: 3.75]
    #[arg(long, value_name = "FACTOR", value_parser = slowdown)]
    pub stream_slowdown: Option<f64>,
}

fn slowdown(text: &str) -> Result<f64, &'static str> {
    let factor = if text.eq_ignore_ascii_case("off") { Ok(f64::INFINITY) } else { text.parse() };
    factor.ok().filter(|factor| *factor >= 1.0).ok_or("expected a number from 1 up, or `off`")
}

/// Reads the file that `--chat-template` names.
pub fn chat_template(path: Option<&Path>) -> Result<Option<String>> {
    let Some(path) = path else { return Ok(None) };
    let text = String::from_utf8(plimsoll_tenancy::read_file(path)?);
    let text = text.with_context(|| format!("{} is not UTF-8 text", path.display()))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    ensure!(!text.trim().is_empty(), "{} is empty", path.display());
    Ok(Some(text))
}

/// Reads and follows a keys file.
pub fn keys(path: Option<&Path>) -> Result<Option<Arc<Watched<Keys>>>> {
    let Some(path) = path else { return Ok(None) };
    let name = path.display().to_string();
    let parse = move |files: &[Vec<u8>]| {
        let keys = Keys::parse(&files[0]).map_err(|error| error.to_string())?;
        keys.warnings().iter().for_each(|warning| tracing::warn!("{name}: {warning}"));
        Ok(keys)
    };
    let keys = Watched::open(vec![path.into()], parse)?;
    ensure!(keys.current().count() > 0, "{}: it has no keys", path.display());
    Ok(Some(Arc::new(keys)))
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; expected HOST:PORT"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "that host has no address".into())
}

fn threads(text: &str) -> Result<NonZero<usize>, String> {
    let count = text.parse().ok().filter(|count: &NonZero<usize>| count.get() <= MAX_THREADS);
    count.ok_or_else(|| format!("expected a whole number from 1 to {MAX_THREADS}"))
}

/// `30`, `30s`, `500ms`, `1.5m` or `2h`.
pub fn time(text: &str) -> Result<Duration, &'static str> {
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3_600.0)];
    let with_unit = units.iter().find_map(|(unit, size)| Some((text.strip_suffix(unit)?, *size)));
    let (number, size) = with_unit.unwrap_or((text, 1.0));
    let seconds = number.trim().parse::<f64>().ok().map(|number| number * size);
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .filter(|time| *time <= MAX_TIME)
        .ok_or("expected a time of at most a year, such as 30s, 500ms, 5m or 1h")
}

/// A [`time`] that is not zero.
pub fn positive_time(text: &str) -> Result<Duration, &'static str> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or("expected a time above zero")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slowdown_is_at_least_one_or_off() {
        assert_eq!(["1", "2.5", "OFF"].map(slowdown), [Ok(1.0), Ok(2.5), Ok(f64::INFINITY)]);
        for wrong in ["", "0", "0.9", "nan", "2,5", "3x"] {
            assert!(slowdown(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn times_take_a_unit_or_mean_seconds() {
        for (text, ms) in
            [("30", 30_000), ("30 s", 30_000), ("500ms", 500), ("1.5m", 90_000), ("0", 0)]
        {
            assert_eq!(time(text), Ok(Duration::from_millis(ms)));
        }
        for wrong in ["", "s", "-1", "nan", "inf", "1e30", "1,5s", "2d"] {
            assert!(time(wrong).is_err(), "{wrong}");
        }
        assert!(positive_time("0s").is_err());
    }
}
