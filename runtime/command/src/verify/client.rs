//! One tenant's side of `/v1/completions`.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use plimsoll_tenancy::{read_file, tls};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::prompts::Prompt;

/// A live deployment may be busy. It is asked this many times, with growing pauses.
const ATTEMPTS: u32 = 4;
/// Enough for a window of a million tokens.
const PATIENCE: Duration = Duration::from_secs(3_600);

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    url: String,
    model: String,
    key: Option<SecretString>,
}

/// A greedy reply.
pub(super) struct Answer {
    pub text: String,
    pub cached_tokens: u64,
    /// The likeliest tokens at each position, with their log-probabilities.
    alternatives: Value,
}

impl Answer {
    /// Bit for bit. A neighbour's influence shows here long before it changes a token.
    pub fn same_as(&self, other: &Answer) -> bool {
        self.text == other.text && self.alternatives == other.alternatives
    }
}

impl Client {
    /// Without a `model`, it takes a listed one, and by preference one of the spec's names.
    pub fn connect(
        url: &str,
        ca: Option<&Path>,
        model: Option<&str>,
        served_as: &[&str],
    ) -> Result<Self> {
        ensure!(
            url.starts_with("http://") || url.starts_with("https://"),
            "the URL must start with http:// or https://"
        );
        let url = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let roots = ca.map_or(Ok(RootCerts::PlatformVerifier), roots)?;
        let tls = TlsConfig::builder()
            .root_certs(roots)
            .unversioned_rustls_crypto_provider(tls::provider());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_global(Some(PATIENCE));
        let agent = config.build().new_agent();

        let reply = agent.get(format!("{url}/v1/models")).call();
        let list = reply.and_then(|mut reply| reply.body_mut().read_to_vec());
        let list: Value =
            serde_json::from_slice(&list.with_context(|| format!("cannot reach {url}"))?)
                .unwrap_or_default();
        let entries = list["data"].as_array().into_iter().flatten();
        let listed = entries
            .filter_map(|entry| entry["id"].as_str())
            .min_by_key(|id| !served_as.contains(id));
        let model = model.or(listed).unwrap_or(served_as[0]).to_owned();
        Ok(Self { agent, url, model, key: None })
    }

    pub fn with_key(&self, key: SecretString) -> Self {
        Self { key: Some(key), ..self.clone() }
    }

    /// A whole answer, from a server that counted the prompt as this side did.
    pub fn answer(&self, prompt: &Prompt, tokens: usize, salt: Option<&str>) -> Result<Answer> {
        let (status, mut reply) = self.post(prompt, tokens, salt)?;
        ensure!(
            status == 200,
            "{} plus {tokens} tokens got {}",
            prompt.tokens,
            describe(status, &reply)
        );
        let usage = reply["usage"].clone();
        let (read, written) = (&usage["prompt_tokens"], &usage["completion_tokens"]);
        ensure!(
            *read == prompt.tokens && *written == tokens,
            "the server counted {read} plus {written} tokens, not {} plus {tokens}",
            prompt.tokens
        );
        let mut take = |path| reply.pointer_mut(path).map(Value::take).unwrap_or_default();
        let alternatives = take("/choices/0/logprobs/top_logprobs");
        let is_scored = |position: &Value| position.as_object().is_some_and(|top| !top.is_empty());
        ensure!(
            alternatives
                .as_array()
                .is_some_and(|all| all.len() == tokens && all.iter().all(is_scored)),
            "the answer lacks log-probabilities, so it cannot be judged"
        );
        let text = take("/choices/0/text").as_str().context("the answer has no text")?.to_owned();
        let cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
        let cached_tokens = cached_tokens.context("the answer does not count its cached tokens")?;
        Ok(Answer { text, cached_tokens, alternatives })
    }

    /// Fails unless a request for one token gets this status, and no answer.
    pub fn refuses(&self, prompt: &Prompt, expected: u16) -> Result<()> {
        let (status, reply) = self.post(prompt, 1, None)?;
        ensure!(reply.get("choices").is_none(), "it was answered");
        ensure!(status == expected, "expected {expected}, but got {}", describe(status, &reply));
        Ok(())
    }

    fn post(&self, prompt: &Prompt, tokens: usize, salt: Option<&str>) -> Result<(u16, Value)> {
        let mut body = json!({
            "model": self.model, "prompt": prompt.text, "max_tokens": tokens,
            "temperature": 0, "logprobs": 5, "ignore_eos": true,
        });
        if let Some(salt) = salt {
            body["cache_salt"] = salt.into();
        }
        let (body, mut attempt) = (body.to_string(), 1);
        loop {
            let mut request = self.agent.post(format!("{}/v1/completions", self.url));
            if let Some(key) = &self.key {
                request =
                    request.header("authorization", format!("Bearer {}", key.expose_secret()));
            }
            let mut reply = request.content_type("application/json").send(&body)?;
            let (status, content) = (reply.status().as_u16(), reply.body_mut().read_to_vec()?);
            if !matches!(status, 429 | 503) || attempt == ATTEMPTS {
                return Ok((status, serde_json::from_slice(&content).unwrap_or_default()));
            }
            thread::sleep(Duration::from_millis(500) * attempt);
            attempt += 1;
        }
    }
}

fn roots(path: &Path) -> Result<RootCerts> {
    let all =
        tls::certificates(&read_file(path)?).map_err(|why| anyhow!("{}: {why}", path.display()))?;
    let all: Vec<_> = all.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    Ok(RootCerts::new_with_certs(&all))
}

fn describe(status: u16, reply: &Value) -> String {
    match &reply["error"]["message"] {
        Value::Null => format!("status {status}"),
        message => format!("status {status}, {message}"),
    }
}
