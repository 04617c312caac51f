//! The process's own limits, descriptors and signals.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::sockopt;

/// Keeps memory, which holds prompts, out of core dumps and away from the user's other processes.
pub fn disable_core_dumps() -> bool {
    let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`.
    let limited = unsafe { libc::setrlimit(libc::RLIMIT_CORE, &none) } == 0;
    // The limit alone does not stop a dump that the kernel pipes to a program.
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes one integer and touches no memory.
    let limited = limited && unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong) } == 0;
    limited
}

/// Raises the limit on open files towards `wanted`, and gives the limit in force.
pub fn allow_open_files(wanted: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } != 0 {
        return wanted;
    }
    let raised = libc::rlimit { rlim_cur: wanted.min(limit.rlim_max).max(limit.rlim_cur), ..limit };
    // SAFETY: as above.
    let is_raised = unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raised) } == 0;
    if is_raised { raised.rlim_cur } else { limit.rlim_cur }
}

/// The descriptors that are open, or the standard three where the system does not list them.
pub fn open_files() -> u64 {
    std::fs::read_dir("/proc/self/fd").map_or(3, |open| open.count() as u64)
}

/// Whether the kernel still holds bytes for this TCP socket that it has not sent. They are lost if
/// a container's network goes with its process. Only Linux says.
pub fn has_unsent_bytes(socket: impl AsFd) -> bool {
    let (socket, mut unsent) = (socket.as_fd().as_raw_fd(), 0 as libc::c_int);
    #[cfg(target_os = "linux")]
    // SAFETY: this request writes one `int`, and the pointer is to a live one.
    unsafe {
        libc::ioctl(socket, libc::SIOCOUTQNSD as _, &mut unsent)
    };
    unsent > 0
}

/// Whether this socket's peer has closed or reset it, even if what it sent has not all been read.
pub fn has_peer_left(socket: impl AsFd) -> bool {
    #[cfg(target_os = "linux")]
    let events = libc::POLLRDHUP;
    #[cfg(not(target_os = "linux"))]
    let events = libc::POLLHUP;
    let mut asked = libc::pollfd { fd: socket.as_fd().as_raw_fd(), events, revents: 0 };
    // SAFETY: the pointer is to one live `pollfd`.
    unsafe { libc::poll(&mut asked, 1, 0) > 0 }
}

/// Has the kernel reset the connections that this socket accepts, once their peer's host has
/// acknowledged nothing for `patience`, or for a minute if that is more.
pub fn probe_silent_peers(listener: impl AsFd, patience: Duration) -> std::io::Result<()> {
    const INTERVAL: Duration = Duration::from_secs(15);
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, INTERVAL)?;
    sockopt::set_tcp_keepintvl(&listener, INTERVAL)?;
    #[cfg(target_os = "linux")]
    {
        let milliseconds = patience.max(4 * INTERVAL).as_millis().min(i32::MAX as u128);
        sockopt::set_tcp_user_timeout(&listener, milliseconds as u32)?;
    }
    Ok(())
}

/// Keeps SIGHUP from ending the process until something listens for it, and makes a write past the
/// limit on a file's size an error like any other.
pub fn ignore_signals() {
    for signal in [libc::SIGHUP, libc::SIGXFSZ] {
        // SAFETY: ignoring a signal runs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Keeps the allocator from holding much more than is in use. By default glibc has eight heaps for
/// each core, and each keeps what its costliest request once needed. Call it before threads start.
pub fn keep_the_heap_small() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, value) in [
        (libc::M_ARENA_MAX, 2),
        (libc::M_MMAP_THRESHOLD, 1 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
    ] {
        #[allow(unsafe_code)]
        // SAFETY: it takes two integers, and changes only where later blocks come from.
        unsafe {
            libc::mallopt(setting, value)
        };
    }
}
