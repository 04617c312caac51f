//! A decode worker's calls to prefill workers.

use std::future::pending;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use plimsoll_engine::Import;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::peers::{Peer, Peers};
use crate::proto::handoff_client::HandoffClient;
use crate::proto::{Unwanted, Wanted};
use crate::protocol::{Layout, Seal, receive};
use crate::ticket::{Subject, Ticket};
use crate::{Error, FRAME_BYTES, Worker};

/// How long a sequence keeps its pages and its place for a worker that says nothing, and how long
/// it keeps its turn at that worker while it waits to have them back.
const GRACE: Duration = Duration::from_secs(1);

/// The bytes that a prefill worker may have sent and this one not yet taken.
const RECEIVE_WINDOW: u32 = 4 << 20;

/// Room for a frame's fields beside its rows.
const FRAME_OVERHEAD: usize = 256;

pub(crate) struct Client {
    pub worker: Worker,
    pub runtime: Handle,
    pub peers: Peers,
    sockets: Arc<Semaphore>,
}

/// What a valid ticket entitles this worker to ask for.
pub(crate) struct Pull {
    pub text: String,
    pub ticket: Ticket,
    pub subject: Subject,
}

/// Each call has a connection of its own, so a restarted peer or a new certificate needs no
/// recovery.
struct Connection {
    calls: HandoffClient<Channel>,
    _socket: OwnedSemaphorePermit,
}

/// A connection on which a transfer may begin.
struct Turn {
    peer: Arc<Peer>,
    connection: Connection,
    _turn: OwnedSemaphorePermit,
}

impl Client {
    pub fn new(worker: Worker) -> Arc<Client> {
        let (runtime, sockets) = (Handle::current(), Arc::new(Semaphore::new(worker.sockets)));
        Arc::new(Client { worker, runtime, peers: Peers::default(), sockets })
    }

    /// Fills the import's pages, and stops as soon as its sequence has ended.
    pub async fn pull(self: &Arc<Self>, pull: Pull, import: Import) -> Result<(), Error> {
        let ((tether, ended), ticket) = (oneshot::channel::<()>(), pull.ticket);
        import.tether(tether);
        tokio::select! {
            biased;
            _ = ended => {
                self.release(&ticket);
                Err(Error::Gone)
            }
            outcome = self.transfer(pull, import) => outcome,
        }
    }

    /// Tells the ticket's worker to free its pages. One call takes all that have gathered, and if
    /// it is lost, the pages expire with their tickets.
    pub fn release(self: &Arc<Self>, ticket: &Ticket) {
        let (client, peer) = (self.clone(), self.peers.at(ticket.address));
        if !peer.add_unwanted(ticket.hold) {
            return;
        }
        self.runtime.spawn(async move {
            while let Some(holds) = peer.take_unwanted() {
                let holds = holds.into_iter().flat_map(u128::to_le_bytes).collect();
                let call = async {
                    let mut connection = client.connect(&peer).await?;
                    Ok::<_, Error>(connection.calls.release(Unwanted { holds }).await?)
                };
                _ = timeout(client.worker.patience, call).await;
            }
        });
    }

    async fn transfer(&self, pull: Pull, import: Import) -> Result<(), Error> {
        let Pull { text, ticket, subject } = pull;
        let (mut turn, import) = self.reach(ticket.address, import).await?;
        let (rows, seal) = (import.rows(), Seal::new(ticket.hold, &subject));
        let wanted = Wanted {
            ticket: text,
            subject: Bytes::copy_from_slice(&subject.0),
            first_row: rows.start as u32,
            end_row: rows.end as u32,
        };
        let (patience, peer) = (self.worker.patience, turn.peer.clone());
        let call = timeout(patience, turn.connection.calls.pull(wanted));
        let frames = call.await.map_err(|_| Error::Stalled)??.into_inner();
        let frames = stream::try_unfold((frames, peer), move |(mut frames, peer)| async move {
            let frame = timeout(patience, frames.message()).await.map_err(|_| Error::Stalled)??;
            peer.hear();
            Ok(frame.map(|frame| (frame, (frames, peer))))
        });
        receive(import, &Layout::of(&self.worker.engine), seal, frames).await
    }

    /// Gets a turn at the worker and pages in the engine together. It holds neither for long
    /// without the other, since other requests may be waiting for either.
    async fn reach(
        &self,
        address: SocketAddr,
        mut import: Import,
    ) -> Result<(Turn, Import), Error> {
        loop {
            let peer = self.peers.at(address);
            let mut turn = Box::pin(self.turn(peer.clone()));
            tokio::select! {
                biased;
                turn = &mut turn => return Ok((turn?, import)),
                () = peer.silent_for(GRACE) => drop(peer),
            }
            let postponed = import.postpone();
            let (turn, (sender, resumed)) = (turn.await?, oneshot::channel());
            postponed.resume(move |import| drop(sender.send(import)));
            // If the sequence ends first, its tether ends this wait.
            let mut resumed = pin!(async {
                let Ok(import) = resumed.await else { return pending().await };
                import
            });
            if let Ok(import) = timeout(GRACE, &mut resumed).await {
                return Ok((turn, import));
            }
            drop(turn);
            import = resumed.await;
        }
    }

    /// All that wait for a silent worker give up together, not a few at a time.
    async fn turn(&self, peer: Arc<Peer>) -> Result<Turn, Error> {
        let patience = self.worker.patience;
        let take = async {
            let _turn = peer.turns.clone().acquire_owned().await.expect("it is never closed");
            let connection = timeout(patience, self.connect(&peer)).await;
            Ok(Turn { peer: peer.clone(), connection: connection.or(Err(Error::Stalled))??, _turn })
        };
        let stall = async {
            sleep(patience).await;
            peer.silent_for(patience).await;
        };
        tokio::select! {
            biased;
            turn = take => turn,
            () = stall => Err(Error::Stalled),
        }
    }

    async fn connect(&self, peer: &Peer) -> Result<Connection, Error> {
        let _socket = self.sockets.clone().acquire_owned().await.expect("it is never closed");
        let address = peer.address;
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
        peer.hear();
        let largest = Layout::of(&self.worker.engine).largest_piece() + FRAME_OVERHEAD;
        let calls = HandoffClient::new(channel).max_decoding_message_size(largest);
        Ok(Connection { calls, _socket })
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
