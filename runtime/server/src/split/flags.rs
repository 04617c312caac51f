//! The hand-off's flags, and everything about them that can be checked before the weights load.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use plimsoll_handoff::{Credentials, Files};
use plimsoll_tenancy::Watched;

use super::{End, Prepared};
use crate::commands::flags::positive_time;
use crate::model::Role;

#[derive(clap::Args)]
#[command(next_help_heading = "Hand-off (split deployments)")]
pub struct Flags {
    /// Where prefill serves pages; decode may connect to this port and no other
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9001")]
    handoff_listen: SocketAddr,
    /// The address that tickets give for this prefill worker [default: --handoff-listen]
    #[arg(long, value_name = "IP[:PORT]", value_parser = advertised)]
    handoff_advertise: Option<(IpAddr, Option<u16>)>,
    /// The PEM authority that signs this deployment's workers, and nothing else
    #[arg(long, value_name = "FILE")]
    handoff_ca: Option<PathBuf>,
    /// This worker's PEM certificate chain
    #[arg(long, value_name = "FILE")]
    handoff_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE")]
    handoff_key: Option<PathBuf>,
    /// Secrets for tickets, one a line; the first signs and all verify
    #[arg(long, value_name = "FILE")]
    ticket_keys: Option<PathBuf>,
    /// How long prefill keeps pages that nobody has claimed
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = positive_time)]
    ticket_lifetime: Duration,
    /// How long a transfer may make no progress; more than the longest engine step
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = positive_time)]
    handoff_timeout: Duration,
    /// The most of a prompt that decode computes itself when it was not handed off
    #[arg(long, value_name = "N", default_value_t = 8_192)]
    max_recompute_tokens: u32,
}

impl Flags {
    /// Reads the secrets and takes the address. `None` for a worker that has no role.
    pub fn prepare(&self, role: Option<Role>) -> Result<Option<Prepared>> {
        let files = [
            ("--handoff-ca", &self.handoff_ca),
            ("--handoff-cert", &self.handoff_cert),
            ("--handoff-key", &self.handoff_key),
            ("--ticket-keys", &self.ticket_keys),
        ];
        let named = |given: bool| {
            let found = files.iter().filter(|(_, path)| path.is_some() == given);
            found.map(|(flag, _)| *flag).collect::<Vec<_>>().join(", ")
        };
        let Some(role) = role else {
            ensure!(named(true).is_empty(), "only a split deployment takes {}", named(true));
            return Ok(None);
        };
        ensure!(named(false).is_empty(), "a split deployment needs {}", named(false));

        let side = match role {
            Role::Prefill => plimsoll_handoff::Role::Prefill,
            Role::Decode => plimsoll_handoff::Role::Decode,
        };
        let parse = move |read: &[Vec<u8>]| {
            let ticket_keys = str::from_utf8(&read[3]).or(Err("the ticket keys are not text"))?;
            let files = Files { ca: &read[0], certificate: &read[1], key: &read[2], ticket_keys };
            Credentials::new(files, side).map_err(|error| error.to_string())
        };
        let paths = files.into_iter().filter_map(|(_, path)| path.clone()).collect();
        let credentials = Arc::new(Watched::open(paths, parse)?);
        Ok(Some(Prepared { credentials, patience: self.handoff_timeout, end: self.end(role)? }))
    }

    fn end(&self, role: Role) -> Result<End> {
        let (ip, port) = self.handoff_advertise.unwrap_or((self.handoff_listen.ip(), None));
        if role == Role::Decode {
            let port = port.unwrap_or(self.handoff_listen.port());
            ensure!(port != 0, "decode needs the prefill workers' port in --handoff-listen, not 0");
            return Ok(End::Decode { port, max_recompute: self.max_recompute_tokens });
        }
        ensure!(
            !ip.is_unspecified(),
            "decode workers cannot connect to {ip}: give this host's address in --handoff-advertise"
        );
        let listener = TcpListener::bind(self.handoff_listen)
            .with_context(|| format!("cannot listen on {} for hand-offs", self.handoff_listen))?;
        listener.set_nonblocking(true)?;
        let address = SocketAddr::new(ip, port.unwrap_or(listener.local_addr()?.port()));
        Ok(End::Prefill { listener, address, lifetime: self.ticket_lifetime })
    }
}

fn advertised(text: &str) -> Result<(IpAddr, Option<u16>), &'static str> {
    let with_port = text.parse().map(|address: SocketAddr| (address.ip(), Some(address.port())));
    (with_port.or_else(|_| text.parse().map(|ip| (ip, None))))
        .or(Err("expected an IP address, with or without a port; a ticket never carries a name"))
}
