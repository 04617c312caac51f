//! No egress: what a serving process may still do, as the kernel enforces it.
//!
//! Seccomp can be applied to threads that already run, but Landlock only from its ABI 8. So the
//! sandbox has two stages. [`Sandbox::prepare`] restricts writing while the process has one thread,
//! and every later thread inherits that. [`Sandbox::enter`] adds the rest once the model is loaded.

#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
mod syscalls;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::path::PathBuf;

use serde::Serialize;

/// What stays allowed. Sockets and files that are already open keep working.
#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    /// Files that are read again. Their folders are granted, because a rule binds an inode and a
    /// rotation replaces it.
    pub read: Vec<PathBuf>,
    /// Files that are appended to and created again after a rotation. Likewise.
    pub append: Vec<PathBuf>,
    /// The TCP ports to which it may connect.
    pub connect: Vec<u16>,
    /// Whether the NVIDIA driver runs in this process. It opens devices and libraries late.
    pub cuda: bool,
}

/// What Landlock enforces on every thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prepared {
    writes: bool,
    ports: bool,
}

/// What the kernel enforces, on every thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Enforced {
    pub no_connections: bool,
    pub no_programs: bool,
    pub no_writes: bool,
    pub no_core_dumps: bool,
}

impl Enforced {
    /// What it does not forbid, in words.
    pub fn gaps(&self) -> Vec<&'static str> {
        let all = [
            (self.no_connections, "outbound connections"),
            (self.no_programs, "running programs"),
            (self.no_writes, "writing files"),
            (self.no_core_dumps, "core dumps"),
        ];
        all.into_iter().filter(|(enforced, _)| !enforced).map(|(_, what)| what).collect()
    }

    /// Whether it lacks a part that such a worker has by default. A GPU worker leaves out the first
    /// stage unless it is told not to, so on most kernels it has none of Landlock's parts.
    pub fn is_failing(&self, cuda: bool) -> bool {
        if cuda { !(self.no_programs && self.no_core_dumps) } else { !self.gaps().is_empty() }
    }
}

#[cfg(target_os = "linux")]
impl Sandbox {
    /// The first stage, for a process that has not started a thread. It leaves reading alone.
    pub fn prepare(&self) -> Prepared {
        let is_alone = std::fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.count() == 1);
        files::restrict(self, files::Stage::Loading, is_alone)
    }

    /// The second stage. Nothing can undo it.
    pub fn enter(&self, prepared: Prepared) -> Enforced {
        let no_core_dumps = crate::process::disable_core_dumps();
        let landlock = files::restrict(self, files::Stage::Serving, false);
        let seccomp = syscalls::restrict(!self.connect.is_empty())
            .inspect_err(|error| tracing::warn!(%error, "seccomp is not available"))
            .is_ok();
        Enforced {
            no_connections: seccomp
                && (self.connect.is_empty() || prepared.ports || landlock.ports),
            no_programs: seccomp,
            no_writes: seccomp && (prepared.writes || landlock.writes),
            no_core_dumps,
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl Sandbox {
    /// Only Linux has Landlock.
    pub fn prepare(&self) -> Prepared {
        Prepared::default()
    }

    /// Only turns core dumps off.
    pub fn enter(&self, Prepared { writes, ports }: Prepared) -> Enforced {
        let no_core_dumps = crate::process::disable_core_dumps();
        Enforced { no_connections: ports, no_programs: false, no_writes: writes, no_core_dumps }
    }
}
