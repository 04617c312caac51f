//! One request's way to the hub: its proxy, its token, its redirects and its further tries.

use std::cell::{Cell, OnceCell};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use fluent_uri::{Uri, UriRef};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::http::{Method, Request, Response};
use ureq::tls::TlsConfig;
use ureq::{Agent, Body};

use super::Hub;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 20;
/// Before each further try, in seconds, unless the hub asks for another time.
pub(super) const PAUSES: [u64; 5] = [1, 2, 4, 8, 8];
const MAX_PAUSE: u64 = 600;
/// What servers leave bare in an address, though no URL may hold it so.
const BARE: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'[')
    .add(b']')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');

/// What a request does about a failure that may pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tries {
    /// The cache can answer instead.
    One,
    Several,
}

pub(super) struct Ask<'a> {
    pub method: Method,
    /// After the endpoint.
    pub path: String,
    /// The first byte wanted.
    pub from: u64,
    pub tries: Tries,
    /// What errors call the file.
    pub what: &'a str,
}

pub(super) struct Transport<'a> {
    hub: &'a Hub,
    agent: OnceCell<Agent>,
    /// Once the hub has answered, the settings are right, so any failure may pass.
    has_answered: Cell<bool>,
}

impl<'a> Transport<'a> {
    pub(super) fn new(hub: &'a Hub) -> Self {
        Self { hub, agent: OnceCell::new(), has_answered: Cell::new(false) }
    }

    /// The endpoint, without any password.
    pub(super) fn name(&self) -> String {
        self.endpoint().map(|url| origin(&url) + url.path().as_str()).unwrap_or_default()
    }

    /// Every reply on the way, in order. The last is no redirect, unless it `suffices`.
    pub(super) fn follow(
        &self,
        ask: &Ask,
        suffices: fn(&Response<Body>) -> bool,
    ) -> Result<(Vec<Response<Body>>, Response<Body>)> {
        let what = ask.what;
        if let Some(variable) = self.hub.environment.offline() {
            return Err(Error::Unreachable(format!(
                "{what} is not in the cache, and {variable} is set"
            )));
        }
        let wrong = |how| Error::Hub(format!("{} redirects {what} {how}", self.name()));
        let url = Uri::parse(format!("{}{}", self.endpoint()?, ask.path));
        let mut url =
            url.map_err(|_| Error::Hub(format!("{what} has a name that no URL holds")))?;
        let mut redirects = Vec::new();
        while redirects.len() <= MAX_REDIRECTS {
            let reply = self.insist(ask, &url)?;
            let moved = reply.status().is_redirection() && !suffices(&reply);
            let Some(location) = header(&reply, "location").filter(|_| moved) else {
                return Ok((redirects, reply));
            };
            let escaped = utf8_percent_encode(location, BARE).to_string();
            let next = UriRef::parse(location).or(UriRef::parse(&*escaped));
            let next = next.ok().and_then(|it| it.resolve_against(&url).ok());
            // A signed address is a secret, so it is never shown.
            let next =
                next.filter(is_web).ok_or_else(|| wrong("to something that is no web address"))?;
            url = next.strip_fragment().to_owned();
            redirects.push(reply);
        }
        Err(wrong("in a circle"))
    }

    fn insist(&self, ask: &Ask, url: &Uri<String>) -> Result<Response<Body>> {
        let mut pauses = PAUSES.into_iter().filter(|_| ask.tries == Tries::Several);
        let environment = &self.hub.environment;
        let host = url.authority().map_or("", |authority| authority.host());
        let (variable, proxy) = environment.proxy(is_tls(url), host)?.unzip();
        let route = variable.map(|name| format!(" through {name}")).unwrap_or_default();
        let failed = format!("cannot get {} from {}{route}", ask.what, origin(url));
        let is_head = ask.method == Method::HEAD;
        let name = if is_head { "HF_HUB_ETAG_TIMEOUT" } else { "HF_HUB_DOWNLOAD_TIMEOUT" };
        // A mirror may fetch a whole shard before it sends the first byte.
        let timeout = environment.timeout(name, if ask.tries == Tries::One { 10 } else { 300 })?;
        loop {
            let request = self.agent()?.configure_request(self.request(ask, url)?);
            let request = request.proxy(proxy.clone()).timeout_per_read(Some(timeout)).build();
            let (cause, asked, may_pass) = match self.agent()?.run(request) {
                Ok(reply) if !matches!(reply.status().as_u16(), 408 | 429 | 500..) => {
                    self.has_answered.set(true);
                    return Ok(reply);
                }
                Ok(reply) => {
                    let cause = format!("it answered {}", reply.status().as_u16());
                    (cause, pause_asked(&reply), true)
                }
                Err(error) => {
                    (error.to_string(), None, self.has_answered.get() || is_passing(&error))
                }
            };
            let pause = pauses.next().filter(|_| may_pass).map(|pause| asked.unwrap_or(pause));
            let Some(pause) = pause.filter(|&pause| pause <= MAX_PAUSE) else {
                let wait = asked.map(|it| format!(", and asks for {it} s")).unwrap_or_default();
                return Err(Error::Unreachable(format!("{failed}: {cause}{wait}")));
            };
            eprintln!("Trying again in {pause} s: {failed}: {cause}");
            (self.hub.sleep)(Duration::from_secs(pause));
        }
    }

    fn request(&self, ask: &Ask, url: &Uri<String>) -> Result<Request<()>> {
        let mut request = (Request::builder().method(&ask.method).uri(url.as_str()))
            .header("accept-encoding", "identity");
        if ask.from > 0 {
            request = request.header("range", format!("bytes={}-", ask.from));
        }
        let is_hub = origin(url) == origin(&self.endpoint()?);
        if let Some(token) = self.hub.environment.token()?.filter(|_| is_hub) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request
            .body(())
            .map_err(|error| Error::Hub(format!("cannot ask for {}: {error}", ask.what)))
    }

    fn endpoint(&self) -> Result<Uri<String>> {
        let url = Uri::parse(self.hub.environment.endpoint().to_owned()).ok();
        let url = url.filter(|url| is_web(url) && !url.has_query() && !url.has_fragment());
        url.ok_or_else(|| Error::Hub("HF_ENDPOINT is not a web address, like https://HOST".into()))
    }

    fn agent(&self) -> Result<&Agent> {
        if let Some(agent) = self.agent.get() {
            return Ok(agent);
        }
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
        let tls = TlsConfig::builder()
            .root_certs(self.hub.environment.roots()?)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("plimsoll/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)));
        Ok(self.agent.get_or_init(|| config.build().new_agent()))
    }
}

pub(super) fn header<'a>(reply: &'a Response<Body>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

fn is_tls(url: &Uri<String>) -> bool {
    url.scheme().as_str().eq_ignore_ascii_case("https")
}

fn is_web(url: &Uri<String>) -> bool {
    let has_host =
        url.authority().is_some_and(|it| !it.host().is_empty() && it.port_to_u16().is_ok());
    has_host && (is_tls(url) || url.scheme().as_str().eq_ignore_ascii_case("http"))
}

/// Scheme, host and port, in one spelling.
fn origin(url: &Uri<String>) -> String {
    let Some(authority) = url.authority() else { return String::new() };
    let usual = if is_tls(url) { 443 } else { 80 };
    let port = authority.port_to_u16().ok().flatten().filter(|&port| port != usual);
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", url.scheme(), authority.host()).to_lowercase()
}

/// A refused connection, an unknown host and a bad certificate are not: a wrong setting fails at once.
fn is_passing(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    let broken = [BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof];
    matches!(error, ureq::Error::Timeout(_))
        || matches!(error, ureq::Error::Io(cause) if broken.contains(&cause.kind()))
}

/// The hub's own header, `RateLimit: "api";r=0;t=55`, wins. A second is added for rounding.
fn pause_asked(reply: &Response<Body>) -> Option<u64> {
    let field = |key| {
        let mut fields = header(reply, "ratelimit")?.split(';');
        fields.find_map(|field| field.trim().strip_prefix(key))
    };
    let reset = field("t=").filter(|_| field("r=") == Some("0"));
    Some(reset.or(header(reply, "retry-after"))?.parse::<u64>().ok()?.saturating_add(1))
}
