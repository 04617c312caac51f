//! Seccomp's part: sockets, programs, and the ways around Landlock.

use std::collections::BTreeMap;

use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::{MaskedEq, Ne};
use seccompiler::{
    BpfProgram, Error, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

/// Calls that are the same on every architecture, and newer than some versions of `libc`.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;

const FORBIDDEN: &[c_long] = &[
    libc::SYS_execve,
    libc::SYS_execveat,
    // These act through another process, or without a system call.
    libc::SYS_ptrace,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_io_uring_setup,
    // Landlock does not cover a file's metadata, nor truncation before its ABI 3.
    libc::SYS_truncate,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    SETXATTRAT,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    REMOVEXATTRAT,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

/// The bits of a socket's type that are not flags.
const SOCKET_KIND: u64 = 0xf;

/// Makes the forbidden calls fail with `EPERM`, on every thread. With `tcp`, plain TCP connections
/// stay possible, and Landlock decides their ports.
pub(super) fn restrict(tcp: bool) -> Result<(), Error> {
    // A call is refused if any of its rules matches, or if it has none.
    let mut refused: BTreeMap<_, _> = FORBIDDEN.iter().map(|&call| (call, Vec::new())).collect();
    let rule = |conditions: &[(u8, seccompiler::SeccompCmpOp, c_int)]| {
        let conditions = conditions.iter().cloned().map(|(argument, test, value)| {
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u64)
        });
        SeccompRule::new(conditions.collect::<Result<_, _>>()?)
    };
    let other_kinds = |argument| {
        let kinds = (0..=SOCKET_KIND as c_int).filter(|&kind| kind != libc::SOCK_STREAM);
        kinds.map(move |kind| rule(&[(argument, MaskedEq(SOCKET_KIND), kind)]))
    };

    // A datagram socket can send to any address without connecting, and so can TCP Fast Open.
    refused.insert(libc::SYS_socketpair, other_kinds(1).collect::<Result<_, _>>()?);
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        let fast_open = (flags, MaskedEq(libc::MSG_FASTOPEN as u64), libc::MSG_FASTOPEN);
        refused.insert(call, vec![rule(&[fast_open])?]);
    }
    if tcp {
        let other_family = rule(&[(0, Ne, libc::AF_INET), (0, Ne, libc::AF_INET6)]);
        let other_protocol = rule(&[(2, Ne, 0), (2, Ne, libc::IPPROTO_TCP)]);
        let rules = other_kinds(1).chain([other_family, other_protocol]);
        refused.insert(libc::SYS_socket, rules.collect::<Result<_, _>>()?);
    } else {
        refused.extend([(libc::SYS_socket, Vec::new()), (libc::SYS_connect, Vec::new())]);
    }

    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(refused, SeccompAction::Allow, refusal.clone(), architecture)?;
    let program = [refuse_x32(refusal.into()).into(), BpfProgram::try_from(filter)?].concat();
    seccompiler::apply_filter_all_threads(&program)
}

/// x86-64 has a second set of numbers for the same calls, which the rules above would not match.
fn refuse_x32(refusal: u32) -> [sock_filter; 3] {
    use libc::{BPF_ABS, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    const FIRST_X32_CALL: u32 = 0x4000_0000;
    let instruction = |code: u32, skip, k| sock_filter { code: code as u16, jt: 0, jf: skip, k };
    [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JGE | BPF_K, 1, FIRST_X32_CALL),
        instruction(BPF_RET | BPF_K, 0, refusal),
    ]
}
