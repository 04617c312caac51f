//! What runs in a worker: its start, its socket, its limits and its signal handlers.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;
use std::{mem, ptr, thread};

use libc::c_int;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::param::page_size;
use rustix::process::{Resource, Rlimit, getrlimit, nice, setrlimit};

use super::{Header, Kind, passing};

/// A worker's socket takes the place of its standard input.
const SOCKET: c_int = 0;

/// The processor time between reports, in microseconds.
const TICK: libc::suseconds_t = 4_000;

/// A worker that has spent this many ticks on one request gives way to the server's own threads
/// from then on, and so do its copies. Five steps leave it a quarter of a contested core.
const COSTLY_TICKS: u32 = 5;
const NICENESS: i32 = 5;

/// Whether a request is being worked on, and for how many ticks so far.
static IS_WORKING: AtomicBool = AtomicBool::new(false);
static TICKS: AtomicU32 = AtomicU32::new(0);
static IS_NICE: AtomicBool = AtomicBool::new(false);
/// What [`Link::limit_memory`] last allowed, and the limit on data that the server itself has.
static ALLOWED: AtomicU64 = AtomicU64::new(0);
static SERVERS_LIMIT: AtomicU64 = AtomicU64::new(u64::MAX);

/// Forks the first worker, which runs `main` on a stack of this size, and gives its socket.
///
/// Call it before the process holds secrets or much memory, which the worker would share, and while
/// no other thread holds a lock that `main` needs. The worker keeps none of the process's files.
pub fn spawn(name: &str, stack: usize, main: impl FnOnce(Link) + Send) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    // A fork keeps only the calling thread, so this one gives the worker its name and its stack.
    let fork = move || {
        // SAFETY: the caller answers for locks, and the child never returns from here.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                _ = catch_unwind(AssertUnwindSafe(|| Link::first(theirs.into()).map(main)));
                exit()
            }
            _ => Ok(fs::read_link("/proc/thread-self")),
        }
    };
    let task = thread::scope(|scope| {
        let thread = thread::Builder::new().name(name.into()).stack_size(stack);
        thread.spawn_scoped(scope, fork)?.join().unwrap_or(Err(io::ErrorKind::Other.into()))
    })?;
    if let Ok(task) = task {
        wait_until_unlisted(&task);
    }
    Ok(ours)
}

/// A thread can be joined before the kernel stops listing it, and the sandbox counts that list.
fn wait_until_unlisted(task: &Path) {
    for _ in 0..1_000 {
        let mut tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        if !tasks.any(|listed| task.ends_with(listed.file_name())) {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// A worker's end of its socket. Once the server has closed the other, any use ends the worker.
pub struct Link {
    socket: UnixStream,
    /// The first worker's sizes. The sandbox would not let it open this later.
    sizes: File,
    /// The bytes of data that [`Link::limit_memory`] counts from.
    base: u64,
}

impl Link {
    fn first(socket: OwnedFd) -> io::Result<Link> {
        adopt(socket);
        // What it would print could quote a request.
        let nowhere = File::options().write(true).open("/dev/null")?;
        let open = fs::read_dir("/proc/self/fd")?.flatten();
        let open: Vec<c_int> =
            open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        // SAFETY: whatever owns these descriptors is never used or dropped in this process. The
        // options take one integer each.
        unsafe {
            libc::dup2(nowhere.as_raw_fd(), 1);
            libc::dup2(nowhere.as_raw_fd(), 2);
            mem::forget(nowhere);
            open.into_iter().filter(|&file| file > 2).for_each(|file| _ = libc::close(file));
            // A copy that outlives its original is then still reaped, in a container too.
            #[cfg(target_os = "linux")]
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong);
            // Memory is counted in page faults, so each must bring one small page.
            #[cfg(target_os = "linux")]
            libc::prctl(libc::PR_SET_THP_DISABLE, 1 as libc::c_ulong, 0_u64, 0_u64, 0_u64);
        }
        // A terminal signals the whole group, and the server needs its workers while it drains.
        for signal in [libc::SIGCHLD, libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGPIPE] {
            handle(signal, libc::SIG_IGN);
        }
        handle(libc::SIGPROF, on_tick as extern "C" fn(c_int) as usize);
        handle(libc::SIGABRT, on_abort as extern "C" fn(c_int) as usize);
        handle(libc::SIGSEGV, on_fault as extern "C" fn(c_int) as usize);
        SERVERS_LIMIT.store(getrlimit(Resource::Data).current.unwrap_or(u64::MAX), SeqCst);
        // The first call may read files, which a signal handler must not.
        page_size();
        // SAFETY: `adopt` opened it, and nothing else owns it.
        let socket = unsafe { UnixStream::from_raw_fd(SOCKET) };
        Ok(Link { socket, sizes: File::open("/proc/self/statm")?, base: 0 })
    }

    /// Waits for a request. Work on it lasts until [`Link::reply`].
    pub fn receive(&mut self) -> Vec<u8> {
        let mut length = [0; 8];
        self.socket.read_exact(&mut length).unwrap_or_else(|_| exit());
        let mut request = vec![0; u64::from_ne_bytes(length) as usize];
        self.socket.read_exact(&mut request).unwrap_or_else(|_| exit());
        TICKS.store(0, SeqCst);
        IS_WORKING.store(true, SeqCst);
        request
    }

    pub fn reply(&mut self, reply: &[u8]) {
        IS_WORKING.store(false, SeqCst);
        let frame = [header(Kind::Reply, reply.len()).as_flattened(), reply].concat();
        self.socket.write_all(&frame).unwrap_or_else(|_| exit());
    }

    /// Waits until the server wants something, and leaves that to be read.
    pub fn wait(&self) {
        passing::wait(socket());
        if passing::has_hung_up(socket()) {
            exit();
        }
    }

    /// Has [`Link::limit_memory`] count from what the first worker holds now.
    pub fn mark_memory(&mut self) -> io::Result<()> {
        let mut sizes = [0; 256];
        let length = self.sizes.read_at(&mut sizes, 0)?;
        let sizes = String::from_utf8_lossy(&sizes[..length]);
        let pages = sizes.split(' ').nth(5).and_then(|data| data.parse::<u64>().ok());
        self.base = pages.ok_or(io::ErrorKind::InvalidData)? * page_size() as u64;
        Ok(())
    }

    /// Has the kernel refuse this worker more than `bytes` of data beyond the mark. Every copy
    /// starts from the same heap, so the same work meets the limit at the same point.
    pub fn limit_memory(&mut self, bytes: u64) {
        ALLOWED.store(bytes, SeqCst);
        limit_data(self.base + bytes);
    }

    /// Makes a copy of this worker for each [`Worker::copy_of`](super::Worker::copy_of), and does
    /// nothing else again. It returns in each copy.
    pub fn multiply(&mut self) {
        IS_WORKING.store(false, SeqCst);
        loop {
            let socket = passing::receive(socket()).unwrap_or_else(|| exit());
            // SAFETY: a worker has one thread.
            if unsafe { libc::fork() } == 0 {
                adopt(socket);
                break;
            }
        }
        self.socket.set_nonblocking(false).unwrap_or_else(|_| exit());
        let tick = libc::timeval { tv_sec: 0, tv_usec: TICK };
        let timer = libc::itimerval { it_interval: tick, it_value: tick };
        // SAFETY: the pointer is to a live `itimerval`.
        if unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, ptr::null_mut()) } != 0 {
            exit();
        }
    }
}

fn socket() -> BorrowedFd<'static> {
    // SAFETY: in a worker it is open from the start to the end.
    unsafe { BorrowedFd::borrow_raw(SOCKET) }
}

/// Makes this the worker's socket, in place of its original's.
fn adopt(socket: OwnedFd) {
    // SAFETY: the descriptor that is replaced is only ever used as the worker's socket.
    if unsafe { libc::dup2(socket.as_raw_fd(), SOCKET) } == -1 {
        exit();
    }
}

/// Runs nothing that the server registered for its own exit.
fn exit() -> ! {
    // SAFETY: it has no conditions.
    unsafe { libc::_exit(0) }
}

fn limit_data(bytes: u64) {
    let current = Some(bytes.min(SERVERS_LIMIT.load(SeqCst)));
    let limit = Rlimit { current, ..getrlimit(Resource::Data) };
    setrlimit(Resource::Data, limit).unwrap_or_else(|_| exit());
}

fn handle(signal: c_int, handler: libc::sighandler_t) {
    // An overflow is handled on the second stack that the standard library gives each thread.
    let stack = if signal == libc::SIGSEGV { libc::SA_ONSTACK } else { 0 };
    // SAFETY: zero is valid for every field, and the handlers below make only system calls.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, libc::SA_RESTART | stack);
        libc::sigfillset(&mut action.sa_mask);
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

fn header(kind: Kind, length: usize) -> Header {
    // SAFETY: zero is valid for every field, and the pointer is to a live `rusage`.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    // A page of its own has cost it a fault, and is resident.
    let bytes = (usage.ru_minflt as u64 * page_size() as u64).min(usage.ru_maxrss as u64 * 1_024);
    [kind as u64, micros(usage.ru_utime) + micros(usage.ru_stime), bytes, length as u64]
        .map(u64::to_ne_bytes)
}

/// Reports from a signal handler. So short a write is never split.
fn report(kind: Kind) {
    if rustix::io::write(socket(), header(kind, 0).as_flattened()).is_err() {
        exit();
    }
}

extern "C" fn on_tick(_: c_int) {
    if !IS_WORKING.load(SeqCst) {
        return;
    }
    if passing::has_hung_up(socket()) {
        exit();
    }
    if TICKS.fetch_add(1, SeqCst) == COSTLY_TICKS && !IS_NICE.swap(true, SeqCst) {
        _ = nice(NICENESS);
    }
    report(Kind::Working);
}

/// An allocation has failed. That was the worker's own limit only if the system has room to spare.
extern "C" fn on_abort(_: c_int) {
    limit_data(u64::MAX);
    let (bytes, rights) = (ALLOWED.load(SeqCst) as usize, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
    if unsafe { mmap_anonymous(ptr::null_mut(), bytes, rights, MapFlags::PRIVATE) }.is_ok() {
        report(Kind::OverMemory);
    }
    exit();
}

extern "C" fn on_fault(_: c_int) {
    if ALLOWED.load(SeqCst) > 0 {
        report(Kind::OverStack);
    }
    exit();
}
