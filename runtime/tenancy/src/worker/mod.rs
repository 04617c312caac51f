//! Processes for work that a tenant controls and that cannot be trusted to stop.
//!
//! A thread cannot be stopped from outside, and its failed allocation or overflowed stack ends the
//! whole program. A process can be, and ends alone. The sandbox forbids running programs and the
//! server has threads, so one process is forked by [`spawn`] at start-up, and each later one is a
//! copy of a worker that is at rest.
//!
//! A worker has one socket. While it works it reports what it has used, every few milliseconds of
//! processor time, and ends if the server has closed the socket. So no process id is ever needed,
//! and no worker outlives the server.

mod inside;
mod passing;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub use inside::{Link, spawn};
pub use passing::has_hung_up;

/// The longest reply, so that a broken worker cannot fill the server's memory.
const MAX_REPLY: u64 = 16 << 20;

/// The start of all that a worker sends: a [`Kind`], its processor time in microseconds, its bytes
/// of memory, and the length of what follows.
type Header = [[u8; 8]; 4];

#[derive(Clone, Copy)]
enum Kind {
    Working,
    Reply,
    OverMemory,
    OverStack,
}

/// What a worker has to say.
#[derive(Debug, PartialEq, Eq)]
pub enum Report {
    Working,
    Reply(Vec<u8>),
    /// It has ended, because it needed more than [`Link::limit_memory`] allowed.
    OverMemory,
    /// It has ended, because it overflowed its stack.
    OverStack,
}

/// What a worker has used since it was forked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub time: Duration,
    /// No less than the memory that it does not share with the worker that it is a copy of.
    pub bytes: u64,
}

/// The server's end of a worker's socket.
pub struct Worker(BufReader<UnixStream>);

impl Worker {
    /// Asks a worker that is in [`Link::multiply`] for a copy of itself, without waiting. If the
    /// system cannot make one, the copy's first use fails.
    pub fn copy_of(original: impl AsFd) -> io::Result<Worker> {
        let (ours, theirs) = UnixStream::pair()?;
        passing::send(original.as_fd(), theirs.into_std()?.as_fd())?;
        Ok(Worker(BufReader::new(ours)))
    }

    /// Sends what [`Link::receive`] will give.
    pub async fn send(&mut self, request: &[u8]) -> io::Result<()> {
        self.0.write_all(&framed(request)).await
    }

    /// Waits for the next report. It is an error if the worker has ended without one, as it does
    /// when the system is short of memory.
    pub async fn report(&mut self) -> io::Result<(Report, Usage)> {
        let mut header = Header::default();
        self.0.read_exact(header.as_flattened_mut()).await?;
        let [kind, micros, bytes, length] = header.map(u64::from_ne_bytes);
        let report = match kind {
            _ if kind == Kind::Working as u64 => Report::Working,
            _ if kind == Kind::OverMemory as u64 => Report::OverMemory,
            _ if kind == Kind::OverStack as u64 => Report::OverStack,
            _ if kind == Kind::Reply as u64 && length <= MAX_REPLY => {
                let mut reply = vec![0; length as usize];
                self.0.read_exact(&mut reply).await?;
                Report::Reply(reply)
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        Ok((report, Usage { time: Duration::from_micros(micros), bytes }))
    }

    /// Ends the worker, whatever it is doing, and waits until it has gone. Dropping this ends it
    /// too.
    pub async fn stop(mut self) {
        _ = self.0.shutdown().await;
        _ = tokio::io::copy_buf(&mut self.0, &mut tokio::io::sink()).await;
    }
}

impl AsFd for Worker {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

/// A request as [`Link::receive`] reads it.
pub fn framed(request: &[u8]) -> Vec<u8> {
    [&(request.len() as u64).to_ne_bytes(), request].concat()
}
