//! Downloads checkpoints into the standard Hugging Face cache.

mod cache;
mod client;
mod download;
mod environment;
#[cfg(test)]
mod tests;
mod transport;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use self::cache::Repo;
use self::client::{Client, Found, RemoteFile};
use self::environment::Environment;
use self::transport::Tries;
use crate::weights::{INDEX, SINGLE, indexed_shards, shard_names, weight_map};
use crate::{CONFIG, EXTRAS, Error, Result, TOKENIZER, TOOL_TEMPLATE};

/// A model hub and the cache of what came from it.
pub struct Hub {
    environment: Environment,
    sleep: fn(Duration),
}

/// A model's configuration at one commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    pub commit: String,
    /// The text of `config.json`.
    pub config: String,
}

impl Hub {
    /// Reads the variables of the hub's own tools, and curl's for proxies.
    pub fn from_env() -> Self {
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self { environment: Environment::new(variables), sleep: thread::sleep }
    }

    /// Pins a revision (by default `main`) to its commit, and reads its `config.json`.
    pub fn resolve(&self, id: &str, revision: Option<&str>) -> Result<Resolved> {
        let snapshot = self.pin(id, revision.unwrap_or("main"))?;
        let path = snapshot.require(CONFIG)?;
        let config = fs::read_to_string(&path).map_err(Error::io(&path))?;
        Ok(Resolved { commit: snapshot.commit, config })
    }

    /// The `hf_quant_config.json` of a commit, if it has one.
    pub fn quantisation(&self, id: &str, commit: &str) -> Result<Option<Vec<u8>>> {
        let snapshot = self.pin(id, commit)?;
        // As at start-up, a cache that has the weights still serves when the hub will not say.
        let seems_whole = shard_names(&snapshot.repo.snapshot(&snapshot.commit)).is_ok();
        if seems_whole && snapshot.look_up(crate::QUANTISATION, Tries::One).is_err() {
            return Ok(None);
        }
        let path = snapshot.file(crate::QUANTISATION)?;
        path.map(|path| fs::read(&path).map_err(Error::io(&path))).transpose()
    }

    /// The names of a commit's tensors, if it has an index of them that can be had.
    #[doc(hidden)]
    pub fn tensor_names(&self, id: &str, commit: &str) -> Result<Option<Vec<String>>> {
        let snapshot = self.pin(id, commit)?;
        // A spec can be written without them, and start-up names any tensor that it then misses.
        let index = snapshot.look_up(INDEX, Tries::One).and_then(|_| snapshot.file(INDEX));
        let names = |index: PathBuf| Ok(weight_map(&index)?.into_keys().collect());
        index.ok().flatten().map(names).transpose()
    }

    /// The folder of a checkpoint, after downloading whatever the cache lacks. A commit that has
    /// been downloaded once needs no network.
    pub fn snapshot(&self, id: &str, revision: &str) -> Result<PathBuf> {
        let snapshot = self.pin(id, revision)?;
        let dir = snapshot.repo.snapshot(&snapshot.commit);
        let has_weights =
            shard_names(&dir).is_ok_and(|all| all.iter().all(|f| dir.join(f).exists()));
        snapshot.small_files(has_weights)?;
        if !has_weights && (dir.join(INDEX).exists() || snapshot.file(SINGLE)?.is_none()) {
            let index = snapshot.file(INDEX)?.ok_or_else(|| {
                Error::Hub(format!("{id} has no safetensors weights, and pickles are never loaded"))
            })?;
            for shard in indexed_shards(&index)? {
                snapshot.require(&shard)?;
            }
        }
        Ok(dir)
    }

    /// The same folder, with no promise of more than the tokenizer and the configuration.
    pub fn without_weights(&self, id: &str, revision: &str) -> Result<PathBuf> {
        let snapshot = self.pin(id, revision)?;
        snapshot.small_files(true)?;
        Ok(snapshot.repo.snapshot(&snapshot.commit))
    }

    /// Copies a checkpoint into a plain folder. A different file that is already there is an error.
    pub fn fetch(&self, id: &str, revision: &str, dir: &Path) -> Result<()> {
        let snapshot = self.snapshot(id, revision)?;
        let shards = shard_names(&snapshot)?;
        fs::create_dir_all(dir).map_err(Error::io(dir))?;
        let names = [CONFIG, TOKENIZER, INDEX, TOOL_TEMPLATE].into_iter().chain(EXTRAS);
        let names = names.chain(shards.iter().map(String::as_str));
        let mut missing = Vec::new();
        for (from, to) in names.map(|name| (snapshot.join(name), dir.join(name))) {
            if from.exists() && cache::needs_copy(&from, &to)? {
                missing.push((from, to));
            }
        }
        missing.iter().try_for_each(|(from, to)| cache::copy(from, to))
    }

    fn pin<'a>(&'a self, id: &'a str, revision: &str) -> Result<Snapshot<'a>> {
        if !is_plain_path(id) || id.split('/').count() > 2 {
            return Err(Error::Hub(format!("{id:?} is not a hub id, which looks like OWNER/NAME")));
        }
        if !is_plain_path(revision) {
            return Err(Error::Hub(format!("{revision:?} is not a commit, a branch or a tag")));
        }
        let no_cache = || Error::Hub("there is no folder for downloads: set HF_HOME".into());
        let repo = Repo::new(&self.environment.cache().ok_or_else(no_cache)?, id);
        let client = Client::new(self, id);
        if is_commit(revision) {
            return Ok(Snapshot { repo, client, commit: revision.into() });
        }
        let cached = repo.reference(revision);
        let tries = if cached.is_some() { Tries::One } else { Tries::Several };
        let commit = match client.describe(revision, CONFIG, tries) {
            Ok(Found::File(file)) => {
                repo.set_reference(revision, &file.commit).map(|()| file.commit)?
            }
            Ok(Found::Never | Found::NotNow) => return Err(client.lacks(revision, CONFIG)),
            Err(error @ Error::Unreachable(_)) => cached.ok_or(error)?,
            Err(error) => return Err(error),
        };
        Ok(Snapshot { repo, client, commit })
    }
}

/// One commit of one model.
struct Snapshot<'a> {
    repo: Repo,
    client: Client<'a>,
    commit: String,
}

impl Snapshot<'_> {
    /// A file's place in the cache, or `None` if this commit has no such file.
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.look_up(name, Tries::Several)?.iter().try_for_each(|file| self.download(file))?;
        Ok(Some(self.repo.snapshot(&self.commit).join(name)).filter(|path| path.exists()))
    }

    /// A file that the hub has and the cache lacks.
    fn look_up(&self, name: &str, tries: Tries) -> Result<Option<RemoteFile>> {
        let path = self.repo.snapshot(&self.commit).join(name);
        if path.exists() || self.repo.is_absent(&self.commit, name) {
            return Ok(None);
        }
        match self.client.describe(&self.commit, name, tries)? {
            Found::File(file) => return Ok(Some(file)),
            Found::Never => self.repo.mark_absent(&self.commit, name),
            Found::NotNow => {}
        }
        Ok(None)
    }

    fn download(&self, file: &RemoteFile) -> Result<()> {
        let _lock = self.repo.lock(&file.etag)?;
        let blob = self.repo.blob(&file.etag);
        if !blob.exists() {
            download::download(&self.client, file, &blob)?;
        }
        self.repo.link(&file.etag, &self.commit, &file.name)
    }

    /// Everything but the weights. The cache does not always know that an optional file does not
    /// exist, so if it `seems_whole` it still serves when the hub will not say.
    fn small_files(&self, seems_whole: bool) -> Result<()> {
        let dir = self.repo.snapshot(&self.commit);
        let seems_whole = seems_whole && [CONFIG, TOKENIZER].iter().all(|it| dir.join(it).exists());
        self.require(CONFIG)?;
        self.require(TOKENIZER)?;
        let tries = if seems_whole { Tries::One } else { Tries::Several };
        for name in EXTRAS.into_iter().chain([TOOL_TEMPLATE]) {
            match self.look_up(name, tries) {
                Err(_) if seems_whole => break,
                // Released caches lack this one, and may be read-only.
                Ok(Some(file)) if seems_whole && name == TOOL_TEMPLATE => {
                    if let Err(error) = self.download(&file) {
                        eprintln!("Going on without {name}: {error}");
                    }
                }
                found => found?.iter().try_for_each(|file| self.download(file))?,
            }
        }
        Ok(())
    }

    fn require(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.ok_or_else(|| self.client.lacks(&self.commit, name))
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether text is safe as part of a URL and of a path.
fn is_plain_path(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    text.split('/').all(|part| !["", ".", ".."].contains(&part) && part.bytes().all(plain))
}
