//! The two requests that a hub must answer: what a file is, and its bytes.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{Hub, is_commit, is_plain_path};
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 5;

/// What the hub says of one file.
pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// Its SHA-256 if it is in large-file storage, and otherwise its Git hash.
    pub etag: String,
    pub size: u64,
}

pub(super) struct Client<'a> {
    hub: &'a Hub,
    id: &'a str,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, id: &'a str) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("plimsoll/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            // A mirror may fetch a whole shard before it sends the first byte.
            .timeout_per_read(Some(Duration::from_secs(300)));
        Self { hub, id, agent: config.build().new_agent() }
    }

    /// `None` if the hub has no such file.
    pub(super) fn describe(&self, revision: &str, name: &str) -> Result<Option<RemoteFile>> {
        // A large file is described by the redirect to its storage, so only redirects within the
        // hub are followed.
        let mut url = self.url(revision, name);
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.head(&url).config().max_redirects(0).build();
            let reply = self.send(request, name)?;
            let header = |name| reply.headers().get(name)?.to_str().ok();
            match (reply.status().as_u16(), header("location")) {
                (300..400, Some(path)) if path.starts_with('/') => {
                    let origin: Vec<_> = self.hub.endpoint.split('/').take(3).collect();
                    url = origin.join("/") + path;
                    continue;
                }
                (200..400, _) => {}
                (404, _) => return Ok(None),
                (status, _) => return Err(self.refused(status, name)),
            }
            let etag = header("x-linked-etag").or(header("etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let etag = etag.filter(|etag| is_plain_path(etag) && !etag.contains('/'));
            let size = header("x-linked-size").or(header("content-length"));
            let commit = header("x-repo-commit").or(Some(revision)).filter(|it| is_commit(it));
            let (Some(etag), Some(Ok(size)), Some(commit)) = (etag, size.map(str::parse), commit)
            else {
                break;
            };
            let (name, commit, etag) = (name.into(), commit.into(), etag.into());
            return Ok(Some(RemoteFile { name, commit, etag, size }));
        }
        let endpoint = &self.hub.endpoint;
        Err(Error::Hub(format!("{endpoint} did not give the commit, hash and size of {name}")))
    }

    /// The file's bytes, and the offset at which they start: `from`, or zero.
    pub(super) fn open(&self, file: &RemoteFile, from: u64) -> Result<(u64, Body)> {
        let mut request = self.agent.get(self.url(&file.commit, &file.name));
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let reply = self.send(request, &file.name)?;
        match reply.status().as_u16() {
            200 => Ok((0, reply.into_body())),
            206 => Ok((from, reply.into_body())),
            status => Err(self.refused(status, &file.name)),
        }
    }

    pub(super) fn lacks(&self, revision: &str, name: &str) -> Error {
        Error::Hub(format!("{} has no {name} in {} at {revision}", self.hub.endpoint, self.id))
    }

    fn url(&self, revision: &str, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.hub.endpoint, self.id, revision.replace('/', "%2F"))
    }

    fn send(&self, request: RequestBuilder<WithoutBody>, name: &str) -> Result<Response<Body>> {
        let (id, endpoint) = (self.id, &self.hub.endpoint);
        if self.hub.offline {
            let reason = format!("{name} of {id} is not in the cache, and HF_HUB_OFFLINE is set");
            return Err(Error::Unreachable(reason));
        }
        let mut request = request.header("accept-encoding", "identity");
        if let Some(token) = &self.hub.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request.call().map_err(|error| {
            Error::Unreachable(format!("cannot get {name} of {id} from {endpoint}: {error}"))
        })
    }

    fn refused(&self, status: u16, name: &str) -> Error {
        let (id, endpoint) = (self.id, &self.hub.endpoint);
        let refusal = format!("{endpoint} answered {status} for {name} of {id}");
        match (status, &self.hub.token) {
            (401 | 403, None) => Error::Hub(format!(
                "{refusal}: there is no such model, or it is private or gated and needs HF_TOKEN"
            )),
            (401 | 403, Some(_)) => Error::Hub(format!(
                "{refusal}: there is no such model, or HF_TOKEN has not been given access to it"
            )),
            (429 | 500.., _) => Error::Unreachable(refusal),
            _ => Error::Hub(refusal),
        }
    }
}
