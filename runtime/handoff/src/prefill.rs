//! The prefill worker: it holds a prompt's pages, names them in a ticket, and serves one pull.

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use plimsoll_engine::{Admitted, HoldId, Tenant};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use crate::proto::handoff_server::{Handoff, HandoffServer};
use crate::proto::{Frame, Released, Unwanted, Wanted};
use crate::protocol::{Layout, Seal, send};
use crate::ticket::{Build, Subject, Ticket};
use crate::{Error, FRAME_BYTES, Worker, unix_time};

/// The transfers that read at once; more wait their turn. This bounds their memory.
const SENDS: usize = 8;

/// A prefill worker's end of the hand-off.
pub struct Prefill {
    worker: Worker,
    address: SocketAddr,
    lifetime: Duration,
    sends: Arc<Semaphore>,
}

/// The pages that one request will leave held. Dropping it without taking its tickets frees them.
pub struct Offer {
    prefill: Arc<Prefill>,
    tenant: Arc<str>,
    holds: Vec<Option<(HoldId, Subject)>>,
}

impl Prefill {
    /// `address` is where decode workers reach this one; `lifetime` is a ticket's.
    pub fn new(worker: Worker, address: SocketAddr, lifetime: Duration) -> Arc<Prefill> {
        Arc::new(Prefill { worker, address, lifetime, sends: Arc::new(Semaphore::new(SENDS)) })
    }

    /// Arranges for as many of a request's prompts to be held as may be.
    pub fn offer(self: &Arc<Self>, tenant: &Tenant, admitted: &mut Admitted) -> Offer {
        let hold = |((prompt, _), is_holdable): ((&[u32], bool), bool)| {
            let mut id = is_holdable.then_some([0; 16])?;
            getrandom::fill(&mut id).ok()?;
            Some((HoldId::from_le_bytes(id), Subject::of(&tenant.name, prompt)))
        };
        let holdable = self.worker.engine.holdable(tenant, admitted);
        let holds: Vec<_> = admitted.prompts().zip(holdable).map(hold).collect();
        for (index, hold) in holds.iter().enumerate() {
            if let Some((id, _)) = hold {
                admitted.hold(index, *id, self.lifetime);
            }
        }
        Offer { prefill: self.clone(), tenant: tenant.name.clone(), holds }
    }

    /// Serves pulls until the future is dropped.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        serve(self.worker.clone(), listener, self).await;
    }

    fn open(
        &self,
        wanted: &Wanted,
    ) -> Result<impl Stream<Item = Result<Frame, Error>> + use<>, Error> {
        let worker = &self.worker;
        let subject = Subject((*wanted.subject).try_into().map_err(|_| Error::InvalidTicket)?);
        let (keys, build) = (&(worker.credentials)().tickets, Build::of(&worker.fingerprint));
        let ticket = keys.verify(&wanted.ticket, &subject, build, unix_time())?;
        let rows = wanted.first_row as usize..wanted.end_row as usize;
        let (layout, seal) = (Layout::of(&worker.engine), Seal::new(ticket.hold, &subject));
        Ok(send(worker.engine.export(ticket.hold), &layout, rows, seal))
    }
}

impl Offer {
    /// A ticket for each sequence that has one. Call it when they have all ended well.
    pub fn tickets(mut self) -> Vec<Option<String>> {
        let Prefill { worker, address, lifetime, .. } = &*self.prefill;
        let (credentials, build) = ((worker.credentials)(), Build::of(&worker.fingerprint));
        let (address, expires) = (*address, unix_time().saturating_add(*lifetime));
        let sign = |(hold, subject)| {
            credentials.tickets.sign(
                Ticket { hold, expires, address, build },
                &self.tenant,
                &subject,
            )
        };
        self.holds.drain(..).map(|hold| hold.map(sign)).collect()
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        for (hold, _) in self.holds.iter().flatten() {
            drop(self.prefill.worker.engine.export(*hold));
        }
    }
}

pub(crate) type Frames = Pin<Box<dyn Stream<Item = Result<Frame, Status>> + Send>>;

#[tonic::async_trait]
impl Handoff for Prefill {
    type PullStream = Frames;

    async fn pull(&self, request: Request<Wanted>) -> Result<Response<Frames>, Status> {
        let frames = self.open(request.get_ref())?;
        let (patience, sends) = (self.worker.patience, self.sends.clone());
        // A task of its own does the sending: the server stops polling a response whose peer has
        // stopped reading, so a time limit inside the response would never fire.
        let (sender, mut receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let Ok(_turn) = timeout(patience, sends.acquire()).await else { return };
            let mut frames = pin!(frames);
            while let Some(frame) = frames.next().await {
                let failed = frame.is_err();
                if sender.send_timeout(frame.map_err(Status::from), patience).await.is_err()
                    || failed
                {
                    return;
                }
            }
        });
        Ok(Response::new(Box::pin(stream::poll_fn(move |context| receiver.poll_recv(context)))))
    }

    async fn release(&self, request: Request<Unwanted>) -> Result<Response<Released>, Status> {
        for hold in request.get_ref().holds.as_chunks().0 {
            drop(self.worker.engine.export(HoldId::from_le_bytes(*hold)));
        }
        Ok(Response::new(Released {}))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Status {
        match error {
            Error::Gone | Error::Expired => Status::not_found(error.to_string()),
            Error::Corrupt => Status::data_loss(error.to_string()),
            _ => Status::invalid_argument(error.to_string()),
        }
    }
}

/// Accepts connections from workers that the CA signed, and gives them to `service`.
pub(crate) async fn serve(worker: Worker, listener: TcpListener, service: Arc<impl Handoff>) {
    // Anyone can begin a handshake. The other half is for workers, which each open only a few.
    let (patience, most_handshakes) = (worker.patience, worker.sockets / 2);
    let sockets = stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((socket, listener)),
                // Out of descriptors, most likely. They come back as connections close.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    });
    let handshakes = sockets.map(move |socket| {
        _ = socket.set_nodelay(true);
        timeout(patience, (worker.credentials)().acceptor.accept(socket))
    });
    let connections = handshakes.buffer_unordered(most_handshakes).filter_map(async |accepted| {
        let accepted = accepted.map_err(std::io::Error::from).flatten();
        accepted.inspect_err(|error| tracing::warn!(%error, "refused a hand-off connection")).ok()
    });
    let served = Server::builder()
        .http2_keepalive_interval(Some(patience))
        .http2_keepalive_timeout(Some(patience))
        .max_frame_size(FRAME_BYTES)
        .serve_with_incoming(
            HandoffServer::from_arc(service),
            connections.map(Ok::<_, std::io::Error>),
        )
        .await;
    if let Err(error) = served {
        tracing::error!(%error, "the hand-off server stopped");
    }
}
