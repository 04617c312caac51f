//! The two requests that a hub must answer: what a file is, and its bytes.

use ureq::Body;
use ureq::http::Method;

use super::transport::{Ask, Transport, Tries, header};
use super::{Hub, is_commit, is_plain_path};
use crate::{Error, Result};

/// What the hub says of one file.
pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// Its SHA-256 if it is in large-file storage, and otherwise its Git hash.
    pub etag: String,
    pub size: u64,
}

pub(super) enum Found {
    File(RemoteFile),
    /// The hub knows the commit, which has no such file and so never will.
    Never,
    /// A bare 404, which a mirror or a proxy also gives when it fails.
    NotNow,
}

pub(super) struct Client<'a> {
    pub hub: &'a Hub,
    id: &'a str,
    transport: Transport<'a>,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, id: &'a str) -> Self {
        Self { hub, id, transport: Transport::new(hub) }
    }

    pub(super) fn describe(&self, revision: &str, name: &str, tries: Tries) -> Result<Found> {
        let (path, what) = (self.path(revision, name), self.what(name));
        let ask = Ask { method: Method::HEAD, path, from: 0, tries, what: &what };
        // A large file is described by the redirect to its storage. A small one's has no size.
        let (redirects, reply) =
            self.transport.follow(&ask, |reply| header(reply, "x-linked-size").is_some())?;
        let first = |name| redirects.iter().chain([&reply]).find_map(|it| header(it, name));
        let commit = first("x-repo-commit");
        let header = |name| header(&reply, name);
        let size = match reply.status().as_u16() {
            200..300 => header("x-linked-size").or(header("content-length")),
            300..400 => header("x-linked-size"),
            404 if commit.is_some() && header("x-error-code") == Some("EntryNotFound") => {
                return Ok(Found::Never);
            }
            404 => return Ok(Found::NotNow),
            status => return Err(self.refused(status, name)),
        };
        let etag = first("x-linked-etag").or(header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| is_plain_path(etag) && !etag.contains('/'));
        let commit = commit.or(Some(revision)).filter(|it| is_commit(it));
        let (Some(etag), Some(Ok(size)), Some(commit)) = (etag, size.map(str::parse), commit)
        else {
            let hub = self.transport.name();
            return Err(Error::Hub(format!(
                "{hub} did not give the commit, hash and size of {name}"
            )));
        };
        Ok(Found::File(RemoteFile {
            name: name.into(),
            commit: commit.into(),
            etag: etag.into(),
            size,
        }))
    }

    /// The file's bytes, and the offset at which they start: `from`, or zero.
    pub(super) fn open(&self, file: &RemoteFile, from: u64) -> Result<(u64, Body)> {
        let (path, what) = (self.path(&file.commit, &file.name), self.what(&file.name));
        let ask = Ask { method: Method::GET, path, from, tries: Tries::Several, what: &what };
        let (_, reply) = self.transport.follow(&ask, |_| false)?;
        match reply.status().as_u16() {
            200 => Ok((0, reply.into_body())),
            206 => Ok((from, reply.into_body())),
            status => Err(self.refused(status, &file.name)),
        }
    }

    pub(super) fn lacks(&self, revision: &str, name: &str) -> Error {
        Error::Hub(format!("{} has no {name} in {} at {revision}", self.transport.name(), self.id))
    }

    fn path(&self, revision: &str, name: &str) -> String {
        format!("/{}/resolve/{}/{name}", self.id, revision.replace('/', "%2F"))
    }

    fn what(&self, name: &str) -> String {
        format!("{name} of {}", self.id)
    }

    fn refused(&self, status: u16, name: &str) -> Error {
        let refusal =
            format!("{} answered {status} for {}", self.transport.name(), self.what(name));
        if !matches!(status, 401 | 403) {
            return Error::Hub(refusal);
        }
        let why = self.hub.environment.why_denied();
        Error::Hub(format!("{refusal}: there is no such model, or {why}"))
    }
}
