//! The decode worker: it checks a ticket against the prompt that it tokenized, then pulls.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, stream};
use plimsoll_engine::{Admitted, Import, Tenant};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::proto::handoff_client::HandoffClient;
use crate::proto::{Frame, Wanted};
use crate::protocol::{Layout, Seal, receive};
use crate::ticket::{Build, Subject, Ticket};
use crate::{Error, FRAME_BYTES, Worker, unix_time};

/// The transfers that run at once; more wait their turn. This bounds their memory.
const PULLS: usize = 4;

/// The bytes that a prefill worker may have sent and this one not yet taken.
const RECEIVE_WINDOW: u32 = 4 << 20;

/// Room for a frame's fields beside its rows.
const FRAME_OVERHEAD: usize = 256;

/// A decode worker's end of the hand-off.
pub struct Decode {
    worker: Worker,
    port: u16,
    max_recompute: u32,
    report: Box<dyn Fn(Result<(), Error>) + Send + Sync>,
    pulls: Semaphore,
}

/// A request's checked tickets, by sequence. If the request is then refused, or ends before its
/// pull begins, the prefill worker is told to free the pages.
pub struct Claims {
    decode: Arc<Decode>,
    each: Vec<Result<Claim, Error>>,
}

struct Claim {
    decode: Arc<Decode>,
    runtime: Handle,
    /// `None` once the pull has begun.
    pull: Option<Pull>,
}

/// What a valid ticket entitles this worker to ask for. Nothing else leads to a connection.
struct Pull {
    text: String,
    ticket: Ticket,
    subject: Subject,
}

impl Decode {
    /// `port` is the only one that it connects to. It computes at most `max_recompute` tokens of
    /// a prompt that was not handed off. `report` hears how each prompt's hand-off went.
    pub fn new(
        worker: Worker,
        port: u16,
        max_recompute: u32,
        report: impl Fn(Result<(), Error>) + Send + Sync + 'static,
    ) -> Arc<Decode> {
        let (report, pulls) = (Box::new(report), Semaphore::new(PULLS));
        Arc::new(Decode { worker, port, max_recompute, report, pulls })
    }

    /// Checks each sequence's ticket against its prompt. Call it within a tokio runtime.
    pub fn claim<'a>(
        self: &Arc<Self>,
        tenant: &Tenant,
        sequences: impl Iterator<Item = (&'a [u32], Option<&'a str>)>,
    ) -> Claims {
        let (credentials, build) =
            ((self.worker.credentials)(), Build::of(&self.worker.fingerprint));
        let claim = |(prompt, text): (&[u32], Option<&str>)| {
            let (text, subject) = (text.ok_or(Error::NoTicket)?, Subject::of(&tenant.name, prompt));
            let ticket = credentials.tickets.verify(text, &subject, build, unix_time())?;
            if ticket.address.port() != self.port {
                return Err(Error::OtherPort);
            }
            let pull = Some(Pull { text: text.into(), ticket, subject });
            Ok(Claim { decode: self.clone(), runtime: Handle::current(), pull })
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

    async fn transfer(&self, pull: Pull, import: Import) -> Result<(), Error> {
        let _turn = self.pulls.acquire().await;
        let (layout, seal) =
            (Layout::of(self.worker.engine.info()), Seal::new(pull.ticket.hold, &pull.subject));
        let frames = self.request(pull, import.rows()).await?;
        receive(import, &layout, seal, frames).await
    }

    /// Each pull has a connection of its own, so a restarted peer or a new certificate needs no
    /// recovery.
    async fn request(
        &self,
        Pull { text, ticket, subject }: Pull,
        rows: Range<usize>,
    ) -> Result<impl Stream<Item = Result<Frame, Error>> + use<>, Error> {
        let (first_row, end_row) = (rows.start as u32, rows.end as u32);
        let subject = Bytes::copy_from_slice(&subject.0);
        let wanted = Wanted { ticket: text, subject, first_row, end_row };
        let patience = self.worker.patience;
        let call =
            async { Ok::<_, Error>(self.connect(ticket.address).await?.pull(wanted).await?) };
        let frames = timeout(patience, call).await.map_err(|_| Error::Stalled)??.into_inner();
        Ok(stream::try_unfold(frames, move |mut frames| async move {
            let frame = timeout(patience, frames.message()).await.map_err(|_| Error::Stalled)??;
            Ok(frame.map(|frame| (frame, frames)))
        }))
    }

    async fn connect(&self, address: SocketAddr) -> Result<HandoffClient<Channel>, Error> {
        let connect = async {
            let endpoint = Endpoint::from_shared(format!("https://{address}"))?
                .initial_stream_window_size(RECEIVE_WINDOW)
                .initial_connection_window_size(RECEIVE_WINDOW)
                .max_frame_size(FRAME_BYTES);
            (self.worker.credentials)().secure(endpoint)?.connect().await
        };
        let channel = connect.await.map_err(|error: tonic::transport::Error| {
            tracing::warn!(%address, ?error, "could not connect to a prefill worker");
            Error::Unreachable
        })?;
        let largest = Layout::of(self.worker.engine.info()).largest_piece() + FRAME_OVERHEAD;
        Ok(HandoffClient::new(channel).max_decoding_message_size(largest))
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
            self.runtime.spawn(async move { decode.report(decode.transfer(pull, import).await) });
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let (decode, Some(pull)) = (self.decode.clone(), self.pull.take()) {
            self.runtime.spawn(async move {
                // If this is lost, the pages expire with the ticket.
                if let Ok(_turn) = timeout(decode.worker.patience, decode.pulls.acquire()).await {
                    _ = decode.request(pull, 0..0).await;
                }
            });
        }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Error {
        match status.code() {
            Code::NotFound => Error::Gone,
            Code::DataLoss => Error::Corrupt,
            Code::InvalidArgument => Error::InvalidTicket,
            Code::OutOfRange => Error::Misplaced,
            _ => Error::Unreachable,
        }
    }
}
