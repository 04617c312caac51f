//! The variables that say where the hub is and how to reach it, as huggingface_hub and curl read them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use ipnet::IpNet;
use ureq::Proxy;
use ureq::tls::{PemItem, RootCerts, parse_pem};

use crate::{Error, Result};

const NO_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

/// An empty variable counts as unset. Nothing is parsed until a request needs it, so a wrong setting cannot stop
/// a start from the cache.
pub(super) struct Environment(BTreeMap<String, String>);

impl Environment {
    pub(super) fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let trimmed = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        Self(trimmed.collect())
    }

    pub(super) fn endpoint(&self) -> &str {
        self.get("HF_ENDPOINT").unwrap_or("https://huggingface.co").trim_end_matches('/')
    }

    /// `None` where no folder is named, not even a home.
    pub(super) fn cache(&self) -> Option<PathBuf> {
        let named = self.path("HF_HUB_CACHE").or_else(|| self.path("HUGGINGFACE_HUB_CACHE"));
        named.or_else(|| Some(self.home()?.join("hub")))
    }

    /// The variable that forbids requests.
    pub(super) fn offline(&self) -> Option<&'static str> {
        let (name, _) = self.first(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])?;
        self.is_on(name).then_some(name)
    }

    pub(super) fn shows_progress(&self) -> bool {
        !self.is_on("HF_HUB_DISABLE_PROGRESS_BARS")
    }

    pub(super) fn token(&self) -> Result<Option<String>> {
        if self.is_on(NO_TOKEN) {
            return Ok(None);
        }
        let saved = self.path("HF_TOKEN_PATH").or_else(|| Some(self.home()?.join("token")));
        let (place, token) = match (self.first(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]), saved) {
            (Some((name, token)), _) => (name.to_owned(), token.to_owned()),
            (None, Some(path)) => (path.display().to_string(), saved_token(&path)?),
            (None, None) => return Ok(None),
        };
        let token = token.trim_start_matches('\u{feff}').trim();
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::Hub(format!("{place} must hold one token and nothing else")));
        }
        Ok((!token.is_empty()).then(|| token.to_owned()))
    }

    /// Why the hub may have said 401 or 403.
    pub(super) fn why_denied(&self) -> String {
        match self.token() {
            Ok(Some(_)) => "HF_TOKEN has not been given access to it".into(),
            _ if self.is_on(NO_TOKEN) => format!("it needs a token, and {NO_TOKEN} is set"),
            _ => "it is private or gated and needs HF_TOKEN".into(),
        }
    }

    /// How long a reply may be silent.
    pub(super) fn timeout(&self, name: &str, usual: u32) -> Result<Duration> {
        let seconds = self.get(name).map_or(Ok(0), str::parse::<u32>);
        let wrong = |_| Error::Hub(format!("{name} must be a whole number of seconds"));
        let seconds = Some(seconds.map_err(wrong)?).filter(|&seconds| seconds > 0);
        Ok(Duration::from_secs(seconds.unwrap_or(usual).into()))
    }

    /// The platform's verifier reads `SSL_CERT_FILE` and `SSL_CERT_DIR` itself, but takes an empty
    /// file name for a wish to trust nobody.
    pub(super) fn roots(&self) -> Result<RootCerts> {
        let is_misled = self.0.contains_key("SSL_CERT_FILE")
            && self.first(["SSL_CERT_FILE", "SSL_CERT_DIR"]).is_none();
        let system = || is_misled.then(openssl_probe::probe)?.cert_file;
        let Some(path) = self.path("CURL_CA_BUNDLE").or_else(system) else {
            return Ok(RootCerts::PlatformVerifier);
        };
        let wrong = |why| Error::Hub(format!("CURL_CA_BUNDLE names {}: {why}", path.display()));
        let mut roots = Vec::new();
        for item in parse_pem(&fs::read(&path).map_err(|error| wrong(error.to_string()))?) {
            if let PemItem::Certificate(root) = item.map_err(|error| wrong(error.to_string()))? {
                roots.push(root);
            }
        }
        if roots.is_empty() {
            return Err(wrong("it holds no certificate in PEM".into()));
        }
        Ok(roots.into())
    }

    /// The proxy for one request, with the variable that names it.
    pub(super) fn proxy(&self, is_tls: bool, host: &str) -> Result<Option<(&'static str, Proxy)>> {
        let [lower, upper] =
            if is_tls { ["https_proxy", "HTTPS_PROXY"] } else { ["http_proxy", "HTTP_PROXY"] };
        let (_, exempt) = self.first(["no_proxy", "NO_PROXY"]).unwrap_or_default();
        let named = self.first([lower, upper, "all_proxy", "ALL_PROXY"]);
        let Some((name, url)) = named.filter(|_| !is_listed(host, exempt)) else { return Ok(None) };
        // The value may hold a password.
        let wrong = |_| Error::Hub(format!("{name} is not a proxy's URL, like http://HOST:PORT"));
        Ok(Some((name, Proxy::new(url).map_err(wrong)?)))
    }

    fn home(&self) -> Option<PathBuf> {
        let caches =
            || self.path("XDG_CACHE_HOME").or_else(|| Some(self.path("HOME")?.join(".cache")));
        self.path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn first<const N: usize>(&self, names: [&'static str; N]) -> Option<(&'static str, &str)> {
        names.into_iter().find_map(|name| Some((name, self.get(name)?)))
    }

    fn is_on(&self, name: &str) -> bool {
        let value = self.get(name).unwrap_or_default().to_lowercase();
        ["1", "on", "yes", "true"].contains(&&*value)
    }

    /// With `~` and `$NAME` expanded, since no shell does that for a manifest's values.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let (home, lookup) = (|| self.get("HOME"), |name: &str| self.get(name));
        Some((&*shellexpand::full_with_context_no_errors(self.get(name)?, home, lookup)).into())
    }
}

/// A container often runs as a user who may not look into the image's home. Public models still load.
fn saved_token(path: &Path) -> Result<String> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match fs::read_to_string(path) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {
            Ok(String::new())
        }
        other => other.map_err(Error::io(path)),
    }
}

/// `list` is `*`, or domains, addresses and networks. A domain stands for those under it too.
fn is_listed(host: &str, list: &str) -> bool {
    let host = host.trim_matches(['[', ']']).trim_end_matches('.').to_lowercase();
    let mut entries = list.split([',', ' ']).filter(|entry| !entry.is_empty());
    entries.any(|entry| match host.parse::<IpAddr>() {
        _ if entry == "*" => true,
        Ok(address) => {
            let network = entry.parse::<IpNet>();
            entry.parse() == Ok(address) || network.is_ok_and(|it| it.contains(&address))
        }
        Err(_) => {
            let domain = entry.trim_start_matches("*.").trim_matches('.').to_lowercase();
            host.strip_suffix(&domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        }
    })
}
