//! Hands one socket to another process, over a second.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recv, recvmsg, sendmsg,
};

const SPACE: usize = rustix::cmsg_space!(ScmRights(1));

/// Never waits.
pub(super) fn send(over: BorrowedFd, socket: BorrowedFd) -> io::Result<()> {
    let (mut space, sockets) = ([MaybeUninit::uninit(); SPACE], [socket]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(over, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)?;
    Ok(())
}

/// Waits for a socket. `None` if the other end has closed.
pub(super) fn receive(over: BorrowedFd) -> Option<OwnedFd> {
    loop {
        let (mut space, mut byte) = ([MaybeUninit::uninit(); SPACE], [0]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(&mut byte)];
        let received = retry_on_intr(|| recvmsg(over, data, &mut control, RecvFlags::empty()));
        received.ok().filter(|message| message.bytes > 0)?;
        // The kernel drops a socket that it has no room for, which its other end then notices.
        if let Some(RecvAncillaryMessage::ScmRights(mut sockets)) = control.drain().next() {
            return sockets.next();
        }
    }
}

/// Waits until there is something to read, or nothing more will come.
pub(super) fn wait(socket: BorrowedFd) {
    _ = retry_on_intr(|| recv(socket, &mut [0], RecvFlags::PEEK));
}

/// Whether the other end has closed, and has left nothing to read. It never waits.
pub fn has_hung_up(socket: impl AsFd) -> bool {
    match recv(socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Ok((_, waiting)) => waiting == 0,
        Err(error) => error == rustix::io::Errno::CONNRESET,
    }
}
