//! Shares out the process's file descriptors, so that no number of connections leaves the audit log
//! or the keys without one.

use anyhow::{Result, ensure};
use plimsoll_tenancy::process;

/// For what is opened after the sharing: the runtime, the audit log, and files that are read again.
const KEPT_BACK: u32 = 24;
/// Asked for beyond all needs, for a driver that opens devices late.
const MARGIN: u32 = 128;
const SURPLUS: u32 = 256;
const HANDOFF: u32 = 512;
/// With fewer, some share would be too small to work.
const LEAST: u32 = 16;

/// The sockets that each use may have open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shares {
    pub connections: u32,
    /// Connections over that limit that are still answered, so that load fails no health check.
    pub surplus: u32,
    pub handoff: u32,
    /// One for each process that holds a grammar.
    pub grammars: u32,
}

impl Shares {
    /// Raises the limit on open files to fit, or else lowers the shares. Call it once the model is
    /// loaded. The `admin` address's are kept back.
    pub fn take(connections: u32, hands_off: bool, grammars: u32, admin: u32) -> Result<Shares> {
        let handoff = if hands_off { HANDOFF } else { 0 };
        let wanted = Shares { connections, surplus: SURPLUS, handoff, grammars };
        let taken = process::open_files() + u64::from(KEPT_BACK + admin);
        let files = process::allow_open_files(taken + wanted.total() + u64::from(MARGIN));
        let least = taken + u64::from(LEAST);
        ensure!(
            files >= least,
            "the limit on open files is {files}, and at least {least} are needed"
        );
        let shares = wanted.within(u32::try_from(files - taken).unwrap_or(u32::MAX));
        if shares.connections < connections {
            let connections = shares.connections;
            tracing::warn!(files, connections, "the limit on open files lowers --max-connections");
        }
        Ok(shares)
    }

    fn total(self) -> u64 {
        [self.connections, self.surplus, self.handoff, self.grammars]
            .into_iter()
            .map(u64::from)
            .sum()
    }

    fn within(self, free: u32) -> Shares {
        if self.total() <= u64::from(free) {
            return self;
        }
        let (handoff, grammars) = (self.handoff.min(free / 4), self.grammars.min(free / 4));
        let rest = free - handoff - grammars;
        let connections = self.connections.min(rest - self.surplus.min(free / 4));
        Shares { connections, surplus: self.surplus.min(rest - connections), handoff, grammars }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_never_exceed_what_is_free_and_none_is_empty() {
        for (connections, handoff) in [(1, 0), (17, HANDOFF), (4_096, 0), (u32::MAX, HANDOFF)] {
            let wanted = Shares { connections, surplus: SURPLUS, handoff, grammars: 999 };
            for free in LEAST..6_000 {
                let shares = wanted.within(free);
                assert!(shares.total() <= free.into(), "{shares:?} of {free}");
                assert!(shares.connections > 0 && shares.surplus >= 4, "{shares:?} of {free}");
                assert!(
                    shares.handoff >= handoff.min(4) && shares.grammars >= 4,
                    "{shares:?} of {free}"
                );
                assert_eq!(shares == wanted, wanted.total() <= free.into());
            }
        }
    }
}
