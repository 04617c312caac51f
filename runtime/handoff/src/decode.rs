//! The decode worker: it checks a ticket against the prompt that it tokenized, then pulls.

use std::sync::Arc;

use plimsoll_engine::{Admitted, Import, Tenant};

use crate::client::{Client, Pull};
use crate::ticket::{Build, Subject, Ticket};
use crate::{Error, Worker, unix_time};

/// A decode worker's end of the hand-off.
pub struct Decode {
    pub(crate) client: Arc<Client>,
    build: Build,
    port: u16,
    max_recompute: u32,
    report: Box<dyn Fn(Result<(), Error>) + Send + Sync>,
}

/// A request's checked tickets, by sequence. If the request is then refused, or ends before its
/// pull begins, the prefill worker is told to free the pages.
pub struct Claims {
    decode: Arc<Decode>,
    each: Vec<Result<Claim, Error>>,
}

struct Claim {
    decode: Arc<Decode>,
    /// `None` once the pull has begun.
    pull: Option<Pull>,
}

impl Decode {
    /// `port` is the only one that it connects to. It computes at most `max_recompute` tokens of
    /// a prompt that was not handed off. `report` hears how each prompt's hand-off went. Call it
    /// within the runtime that is to carry the transfers.
    pub fn new(
        worker: Worker,
        port: u16,
        max_recompute: u32,
        report: impl Fn(Result<(), Error>) + Send + Sync + 'static,
    ) -> Arc<Decode> {
        let (build, report) = (Build::of(&worker.fingerprint), Box::new(report));
        Arc::new(Decode { client: Client::new(worker), build, port, max_recompute, report })
    }

    /// Whether it has nothing more to ask of any prefill worker, or to tell one.
    pub fn is_quiet(&self) -> bool {
        self.client.peers.is_empty()
    }

    /// The ticket, if it is valid and this tenant's. Nothing else leads to a connection.
    pub(crate) fn owned(&self, tenant: &str, text: &str) -> Result<Ticket, Error> {
        let keys = &(self.client.worker.credentials)().tickets;
        let ticket = keys.verify_owner(text, tenant, self.build, unix_time())?;
        if ticket.address.port() == self.port { Ok(ticket) } else { Err(Error::OtherPort) }
    }

    /// Checks each sequence's ticket against its prompt.
    pub fn claim<'a>(
        self: &Arc<Self>,
        tenant: &Tenant,
        sequences: impl Iterator<Item = (&'a [u32], Option<&'a str>)>,
    ) -> Claims {
        let credentials = (self.client.worker.credentials)();
        let claim = |(prompt, text): (&[u32], Option<&str>)| {
            let (text, subject) = (text.ok_or(Error::NoTicket)?, Subject::of(&tenant.name, prompt));
            credentials.tickets.verify(text, &subject, self.build, unix_time())?;
            let ticket = self.owned(&tenant.name, text)?;
            let pull = Some(Pull { text: text.into(), ticket, subject });
            Ok(Claim { decode: self.clone(), pull })
        };
        Claims { decode: self.clone(), each: sequences.map(claim).collect() }
    }

    fn report(&self, outcome: Result<(), Error>) {
        match outcome {
            Ok(()) | Err(Error::NoTicket) => {}
            // Any client can cause these at will.
            Err(error @ (Error::InvalidTicket | Error::Gone)) => {
                tracing::debug!(%error, "no hand-off")
            }
            Err(error) => tracing::warn!(%error, "a hand-off failed"),
        }
        (self.report)(outcome);
    }
}

impl Claims {
    /// Makes each sequence with a valid ticket pull its KV once it has pages.
    pub fn attach(self, admitted: &mut Admitted) {
        admitted.limit_recompute(self.decode.max_recompute);
        for (index, claim) in self.each.into_iter().enumerate() {
            match claim {
                Ok(claim) => admitted.import(index, |import| claim.begin(import)),
                Err(error) => self.decode.report(Err(error)),
            }
        }
    }
}

impl Claim {
    fn begin(mut self, import: Import) {
        if let (decode, Some(pull)) = (self.decode.clone(), self.pull.take()) {
            let transfer = async move { decode.report(decode.client.pull(pull, import).await) };
            self.decode.client.runtime.spawn(transfer);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(pull) = &self.pull {
            self.decode.client.release(&pull.ticket);
        }
    }
}
