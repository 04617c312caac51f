//! A tenant that keeps sending costly schemas, through the grammar workers that `serve` uses.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use plimsoll_engine::{Engine, Event, Request, Sampling, Tenant};
use plimsoll_server::grammars::{Grammars, Guide, Limits, Nursery, Verdict};
use plimsoll_text::{Shape, Source, Text, Thinking};
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use super::gaps::Gaps;
use super::load::Load;

/// The requests that the tenant has open at once, each for this many tokens.
const AT_ONCE: usize = 4;
const TOKENS: u32 = 32;
const TIME_A_ROUND: Duration = Duration::from_secs(5);

pub struct Schemas {
    schemas: Vec<Value>,
    nursery: Nursery,
}

impl Schemas {
    /// Call it before any thread starts.
    pub fn read(paths: &[PathBuf]) -> Result<Schemas> {
        let read = |path: &PathBuf| {
            let bytes = plimsoll_tenancy::read_file(path)?;
            let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
            serde_json::from_slice(json).with_context(|| format!("{} is not JSON", path.display()))
        };
        let schemas = paths.iter().map(read).collect::<Result<_>>()?;
        Ok(Schemas { schemas, nursery: Nursery::spawn(true) })
    }

    /// `checkpoint` has the tokenizer.
    pub fn measure(self, load: &mut Load, checkpoint: &Path) -> Result<Gaps> {
        let (text, info) = (Text::load(checkpoint, &Default::default())?, load.engine.info());
        let source = |schema| {
            text.source(&Shape { thinking: Thinking::No, answer: Some(schema), calls: None })
        };
        let sources = self.schemas.iter().map(source).collect::<Result<Vec<_>, _>>()?;
        let time = TIME_A_ROUND * load.rounds as u32;
        let limits = Limits::new(None, info.limits.sequences, time);
        let grammars = Grammars::new(self.nursery, &text.lexicon(info.vocab), limits);
        Gaps::measure(load, "the schemas".into(), |load| {
            let began = Instant::now();
            let (engine, grammars, sources) = (load.engine, &grammars, &sources);
            let client = |first: usize| async move {
                for index in (first..).step_by(AT_ONCE).take_while(|_| began.elapsed() < time) {
                    request(engine, grammars, &sources[index % sources.len()], index as u64)
                        .await?;
                }
                Ok(())
            };
            Runtime::new()?.block_on(join_all((0..AT_ONCE).map(client))).into_iter().collect()
        })
    }
}

/// A refused schema has cost what it could, and is no error here.
async fn request(engine: &Engine, grammars: &Grammars, source: &Source, seed: u64) -> Result<()> {
    let heavy = Tenant::named("heavy");
    let Ok(compiled) = grammars.compile(&heavy.name, source.clone()).await else { return Ok(()) };
    let request = Request {
        prompt: Arc::new([0]),
        max_tokens: TOKENS,
        sampling: Sampling { temperature: 1.0, seed, ..Sampling::default() },
        constraint: Some(Box::new(Guide::new(&compiled, TOKENS, Verdict::default()))),
        ..Request::default()
    };
    let (sender, mut ends) = mpsc::unbounded_channel();
    let _running = engine.submit(engine.admit(&heavy, vec![request])?, move |_, event| {
        !matches!(event, Event::Ended(_)) || sender.send(()).is_ok()
    });
    ends.recv().await.context("the engine stopped")
}
