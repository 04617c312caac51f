//! Downloads checkpoints into the standard Hugging Face cache.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::{env, fs};

use self::cache::Repo;
use self::client::Client;
use crate::weights::{INDEX, SINGLE, indexed_shards, shard_names};
use crate::{CONFIG, EXTRAS, Error, Result, TOKENIZER};

/// A model hub and the cache of what came from it.
pub struct Hub {
    /// `None` where the environment names no folder, not even a home.
    cache: Option<PathBuf>,
    endpoint: String,
    token: Option<String>,
    offline: bool,
}

/// A model's configuration at one commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    pub commit: String,
    /// The text of `config.json`.
    pub config: String,
}

impl Hub {
    /// Reads `HF_HUB_CACHE`, `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` as the hub's
    /// own tools do.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let text = |name| lookup(name).map(|v| v.trim().to_owned()).filter(|v| !v.is_empty());
        let path = |name| {
            let value = text(name)?;
            match (value.strip_prefix("~/"), text("HOME")) {
                (Some(rest), Some(home)) => Some(Path::new(&home).join(rest)),
                _ => Some(PathBuf::from(value)),
            }
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let saved_token = || fs::read_to_string(home.as_ref()?.join("token")).ok();
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Self {
            cache: path("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub"))),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: text("HF_TOKEN").or_else(|| Some(saved_token()?.trim().to_owned())),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
        }
    }

    /// Pins a revision (by default `main`) to its commit, and reads its `config.json`.
    pub fn resolve(&self, id: &str, revision: Option<&str>) -> Result<Resolved> {
        let snapshot = self.pin(id, revision.unwrap_or("main"))?;
        let path = snapshot.require(CONFIG)?;
        let config = fs::read_to_string(&path).map_err(Error::io(&path))?;
        Ok(Resolved { commit: snapshot.commit, config })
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
        let names = [CONFIG, TOKENIZER, INDEX].into_iter().chain(EXTRAS);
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
        let repo = Repo::new(self.cache.as_ref().ok_or_else(no_cache)?, id);
        let client = Client::new(self, id);
        if is_commit(revision) {
            return Ok(Snapshot { repo, client, commit: revision.into() });
        }
        let commit = match client.describe(revision, CONFIG) {
            Ok(Some(file)) => repo.set_reference(revision, &file.commit).map(|()| file.commit)?,
            Ok(None) => return Err(client.lacks(revision, CONFIG)),
            Err(error @ Error::Unreachable(_)) => repo.reference(revision).ok_or(error)?,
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
        let path = self.repo.snapshot(&self.commit).join(name);
        if path.exists() {
            return Ok(Some(path));
        }
        if self.repo.is_absent(&self.commit, name) {
            return Ok(None);
        }
        let Some(file) = self.client.describe(&self.commit, name)? else {
            // Without its configuration, it may be the commit that is missing, and only for now.
            if name != CONFIG {
                self.repo.mark_absent(&self.commit, name);
            }
            return Ok(None);
        };
        let _lock = self.repo.lock(&file.etag)?;
        let blob = self.repo.blob(&file.etag);
        if !blob.exists() {
            download::download(&self.client, &file, &blob)?;
        }
        self.repo.link(&file.etag, &path)?;
        Ok(Some(path))
    }

    /// Everything but the weights. Other tools do not always record that an optional file does not
    /// exist, so what they left, if it `seems_whole`, still serves when the hub cannot be asked.
    fn small_files(&self, seems_whole: bool) -> Result<()> {
        self.require(CONFIG)?;
        self.require(TOKENIZER)?;
        match EXTRAS.iter().try_for_each(|name| self.file(name).map(drop)) {
            Err(Error::Unreachable(_)) if seems_whole => Ok(()),
            other => other,
        }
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
