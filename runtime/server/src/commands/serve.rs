//! `serve`: check the settings, load the model, enter the sandbox, listen.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::http::HeaderValue;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use plimsoll_capacity::{Bytes, Hosting};
use plimsoll_engine::Settings;
use plimsoll_tenancy::audit::{AuditLog, OnError, Opened};
use plimsoll_tenancy::sandbox::{Enforced, Prepared, Sandbox};
use plimsoll_tenancy::{Watched, process, tls};
use tokio_rustls::rustls::ServerConfig;
use tracing::level_filters::LevelFilter;

use super::flags::{self, address, positive_time, time};
use crate::admin;
use crate::deployment::{Deployment, Workers};
use crate::descriptors::Shares;
use crate::grammars::{self, Grammars, Nursery};
use crate::http::{self, Limits, Listener};
use crate::journal::{self, Journal};
use crate::logging;
use crate::model::{LoadOptions, cores};
use crate::room::Room;
use crate::state::{Guards, State};
use crate::upkeep::{self, Followed};

#[derive(clap::Args)]
pub struct Args {
    /// The address to serve on; port 0 takes a free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000", value_parser = address)]
    listen: SocketAddr,
    #[command(flatten)]
    load: flags::Load,
    #[command(flatten)]
    pace: flags::Pace,
    /// Refuse to serve other weights than these, as `fetch` or /version gives them
    #[arg(long, value_name = "DIGEST", value_parser = digest)]
    weights_digest: Option<String>,
    /// The names that requests may give as their model [default: the spec's]
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Vec<String>,
    /// A Jinja template to use in place of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Tenants' keys, one `TENANT SECRET [name=value…]` a line
    #[arg(long, value_name = "FILE", help_heading = "Isolation")]
    keys: Option<PathBuf>,
    /// Serve beyond loopback without keys
    #[arg(long, help_heading = "Isolation")]
    no_auth: bool,
    /// Let pages from these origins call the API in a browser; * is any
    #[arg(long, value_name = "ORIGIN", num_args = 1.., value_delimiter = ',', value_parser = http::origin, help_heading = "Isolation")]
    cors_origin: Vec<HeaderValue>,
    /// A PEM certificate chain, for HTTPS
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "Isolation")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "Isolation")]
    tls_key: Option<PathBuf>,
    /// Append JSON records of each request, and of the process; `-` is standard output
    #[arg(long, value_name = "FILE", help_heading = "Isolation")]
    audit_log: Option<PathBuf>,
    /// This worker's name in the audit log, which no other may have at the same time [default: HOST:PORT]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new(), help_heading = "Isolation")]
    worker_name: Option<String>,
    /// What to do with requests while the audit log cannot be written
    #[arg(long, value_name = "ACTION", default_value = "refuse", value_parser = on_error(), help_heading = "Isolation")]
    audit_on_error: OnError,
    /// Refuse to start unless the kernel enforces the whole sandbox
    #[arg(long, help_heading = "Isolation")]
    require_sandbox: bool,
    /// Do without the sandbox, for a debugger or a profiler
    #[arg(long, help_heading = "Isolation")]
    no_sandbox: bool,
    /// The time between canaries; 0 leaves those at start-up and after a failed stamp
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time, help_heading = "Isolation")]
    canary_interval: Duration,

    /// The requests that may wait, over all tenants
    #[arg(long, value_name = "N", default_value_t = 1_024, help_heading = "Limits")]
    max_queued: u32,
    /// How long a request may wait to start
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = positive_time, help_heading = "Limits")]
    queue_timeout: Duration,
    /// The connections that may carry requests, of which a tenant may have half
    #[arg(long, value_name = "N", default_value_t = Hosting::CONNECTIONS, value_parser = value_parser!(u32).range(1..), help_heading = "Limits")]
    max_connections: u32,
    /// The memory of connections, requests and unread replies, of which a tenant may have half [default: the plan's]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(8..), help_heading = "Limits")]
    request_memory: Option<u32>,
    /// The memory of all grammars, of which a tenant may have half [default: 1024, or 8 for each sequence of a step]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(grammars::LEAST_MEBIBYTES..), help_heading = "Limits")]
    grammar_memory: Option<u32>,
    /// For a TLS handshake, and for a request's headers
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = positive_time, help_heading = "Limits")]
    header_timeout: Duration,
    /// Between requests, for a request's body, and for a client that reads nothing
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = positive_time, help_heading = "Limits")]
    idle_timeout: Duration,
    /// How long one engine step may take before /health fails
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = positive_time, help_heading = "Limits")]
    stall_timeout: Duration,
    /// How long running requests may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = time, help_heading = "Limits")]
    drain_timeout: Duration,

    /// off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", help_heading = "Log")]
    log_level: LevelFilter,
    /// How log lines are written
    #[arg(long, value_name = "FORMAT", default_value = "auto", help_heading = "Log")]
    log_format: logging::Format,

    #[command(flatten)]
    admin: admin::Flags,
    #[command(flatten)]
    split: crate::split::Flags,
}

pub fn run(deployment: &'static Deployment, args: Args) -> Result<()> {
    let began = Instant::now();
    // Keys may rotate during a long load. The first look at them afterwards finds the change.
    process::ignore_signals();
    let nursery = Nursery::spawn(!args.no_sandbox);
    process::keep_the_heap_small();
    logging::collect(args.log_level, args.log_format);
    let options = args.load_options()?;
    args.check(deployment, &options)?;
    let cuda = deployment.worker(options.role)?.cuda;

    // Whatever can be wrong with a file or an address shows before the wait for the weights.
    let (keys, tls, audit) = (flags::keys(args.keys.as_deref())?, args.tls()?, args.audit()?);
    let mut followed = Followed::new();
    followed.extend(keys.clone().map(|keys| (upkeep::KEYS, keys as _)));
    followed.extend(tls.clone().map(|tls| (upkeep::TLS, tls as _)));
    let split = args.split.prepare(options.role)?;
    followed.extend(split.as_ref().map(|split| (upkeep::HANDOFF, split.credentials.clone() as _)));
    let admin = args.admin.prepare(tls.clone())?;
    let admin_keys = admin.as_ref().and_then(|admin| admin.keys.clone());
    followed.extend(admin_keys.map(|keys| (upkeep::ADMIN_KEYS, keys as _)));
    let listener = Listener::bind(args.listen, tls)?;
    let author = journal::author(args.worker_name.clone(), listener.port()?)?;
    let sandbox = Sandbox {
        read: followed.iter().flat_map(|(_, files)| files.paths()).cloned().collect(),
        append: audit.iter().filter_map(|log| log.path()).map(PathBuf::from).collect(),
        connect: split.iter().filter_map(|split| split.port()).collect(),
        cuda,
    };

    let dir = deployment.locate(options.weights.as_deref())?;
    // The first stage would stop the NVIDIA driver from loading its own kernel modules, so a GPU
    // worker takes it only when it must be sure of the whole sandbox.
    let is_early = !args.no_sandbox && (!cuda || args.require_sandbox);
    let prepared = if is_early { sandbox.prepare() } else { Prepared::default() };
    // Not sooner: on older kernels that stage covers only the threads that start after it.
    logging::begin_writing();
    let (model, identity) =
        deployment.load_identified(&dir, &options, args.weights_digest.as_deref())?;
    if let Some(pinned) = &args.weights_digest {
        let found = &identity.weights_digest;
        ensure!(
            found == pinned,
            "the weights' digest is {found}, but --weights-digest is {pinned}"
        );
    }
    let info = model.engine.info();
    let wanted =
        grammars::Limits::new(args.grammar_memory, info.limits.sequences, args.queue_timeout);
    let for_admin = admin.as_ref().map_or(0, |_| admin::CONNECTIONS);
    let shares = Shares::take(args.max_connections, split.is_some(), wanted.workers, for_admin)?;
    let limits = grammars::Limits { workers: shares.grammars, ..wanted };
    let grammars = Grammars::new(nursery, &model.text.lexicon(info.vocab), limits);
    let (context, reserve) = (info.capacity.context(), info.capacity.devices()[0].reserve);
    let mut hosting =
        Hosting::new((!cuda).then_some(reserve), context, info.limits.sequences as u32);
    if let Some(mebibytes) = args.request_memory {
        hosting.requests = Bytes(u64::from(mebibytes) << 20);
    }
    let room = Room::new(hosting, context.0 as usize, shares.connections, keys.is_some());
    let sandbox = args.enter(&sandbox, prepared)?;
    logging::hide_panic_messages();

    let worker = author.worker.clone();
    let audit = audit.map(|opened| AuditLog::start(opened, args.audit_on_error, author));
    let audit = audit.transpose()?.map(Arc::new);
    let guards = Guards { keys, audit: audit.clone(), sandbox, origins: args.cors_origin.clone() };
    let mut state =
        State::new(deployment, model, identity, args.names(deployment), guards, room, grammars)?;
    tracing::info!(
        model = state.model_names[0],
        context = state.capacity.context().0,
        hardware = state.engine.info().description,
        fingerprint = state.fingerprint,
        ms = began.elapsed().as_millis() as u64,
        "loaded"
    );

    // The cores belong to the model: one thread carries thousands of streams.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads((cores() / 8).clamp(1, 4))
        .thread_name("plimsoll-http")
        .enable_all()
        .build()?;
    let inside = runtime.enter();
    if let Some(split) = split {
        state.split = split.start(&state, shares.handoff)?;
    }
    let state = Arc::new(state);
    let journal = Journal::start(state.clone());
    drop(inside);
    let outcome = runtime.block_on(async {
        upkeep::start(&state, &journal, followed)?;
        admin.map(|admin| admin.start(state.clone(), worker)).transpose()?;
        listener.serve(state, args.limits(shares)).await
    });
    // This drops what is left of any request, which writes its last record.
    runtime.shutdown_timeout(Duration::from_secs(1));
    journal.stop();
    audit.inspect(|log| log.close());
    outcome.inspect(|()| tracing::info!("stopped"))
}

impl Args {
    fn check(&self, deployment: &Deployment, options: &LoadOptions) -> Result<()> {
        let is_split = matches!(deployment.workers, Workers::Split { .. });
        let is_local = self.listen.ip().to_canonical().is_loopback();
        ensure!(
            !is_split || options.role.is_some(),
            "a split deployment needs --role prefill or --role decode"
        );
        ensure!(!(self.no_auth && self.keys.is_some()), "--no-auth contradicts --keys");
        ensure!(
            !(self.no_sandbox && self.require_sandbox),
            "--no-sandbox contradicts --require-sandbox"
        );
        ensure!(
            is_local || self.no_auth || self.keys.is_some(),
            "{} is not a loopback address: give --keys FILE, or --no-auth to let anyone in",
            self.listen
        );
        Ok(())
    }

    fn load_options(&self) -> Result<LoadOptions> {
        let settings = Settings {
            max_queued: self.max_queued,
            queue_timeout: self.queue_timeout,
            canary_interval: Some(self.canary_interval).filter(|time| !time.is_zero()),
            stall_after: self.stall_timeout,
            ..Settings::default()
        };
        let chat_template = flags::chat_template(self.chat_template.as_deref())?;
        let stream_slowdown = self.pace.stream_slowdown;
        Ok(LoadOptions { settings, chat_template, stream_slowdown, ..self.load.options() })
    }

    fn limits(&self, shares: Shares) -> Limits {
        Limits {
            connections: shares.connections,
            surplus: shares.surplus,
            header: self.header_timeout,
            idle: self.idle_timeout,
            drain: self.drain_timeout,
        }
    }

    fn names(&self, deployment: &Deployment) -> Vec<String> {
        match self.served_model_name.is_empty() {
            true => deployment.served_as.iter().map(|name| name.to_string()).collect(),
            false => self.served_model_name.clone(),
        }
    }

    fn tls(&self) -> Result<Option<Arc<Watched<ServerConfig>>>> {
        let (Some(chain), Some(key)) = (&self.tls_cert, &self.tls_key) else { return Ok(None) };
        let parse = |files: &[Vec<u8>]| tls::server_config(&files[0], &files[1]);
        Ok(Some(Arc::new(Watched::open(vec![chain.clone(), key.clone()], parse)?)))
    }

    fn audit(&self) -> Result<Option<Opened>> {
        let log = self.audit_log.as_deref().map(AuditLog::open);
        log.transpose().context("cannot open the audit log")
    }

    fn enter(&self, sandbox: &Sandbox, prepared: Prepared) -> Result<Enforced> {
        let enforced = match self.no_sandbox {
            true => {
                Enforced { no_core_dumps: process::disable_core_dumps(), ..Enforced::default() }
            }
            false => sandbox.enter(prepared),
        };
        let Enforced { no_connections, no_programs, no_writes, no_core_dumps } = enforced;
        tracing::info!(no_connections, no_programs, no_writes, no_core_dumps, "sandbox");
        let gaps = enforced.gaps().join(", ");
        if !gaps.is_empty() {
            ensure!(
                !self.require_sandbox,
                "--require-sandbox is set, but this kernel cannot forbid {gaps}"
            );
            tracing::warn!("the sandbox does not forbid {gaps}");
        }
        Ok(enforced)
    }
}

fn digest(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_lowercase();
    let parts = text.strip_prefix("blake3:").unwrap_or(&text);
    let is_whole = parts.splitn(2, '+').all(|part| blake3::Hash::from_hex(part).is_ok());
    is_whole.then(|| format!("blake3:{parts}")).ok_or("expected `blake3:` and 64 hex digits")
}

fn on_error() -> impl TypedValueParser<Value = OnError> {
    PossibleValuesParser::new(["refuse", "continue"])
        .map(|action| if action == "refuse" { OnError::Refuse } else { OnError::Continue })
}
