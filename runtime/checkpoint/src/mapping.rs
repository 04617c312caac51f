//! A mapped file that cannot kill the process.
//!
//! Reading a page that a file has lost, because it was cut or its disk failed, raises SIGBUS. The
//! handler here puts zeros in place of the whole mapping and marks it, so that the read goes on and
//! the load ends with an error. Any other SIGBUS goes to the handler that was there before.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, iter, mem, ptr};

use memmap2::{Mmap, UncheckedAdvice};

pub(crate) struct Mapping {
    map: Mmap,
    slot: &'static Slot,
}

/// What the handler knows of one mapping. It may take no lock, so slots are reused, never freed.
struct Slot {
    is_taken: AtomicBool,
    /// Zero while it describes no mapping.
    start: AtomicUsize,
    length: AtomicUsize,
    has_failed: AtomicBool,
    next: OnceLock<&'static Slot>,
}

static FIRST: OnceLock<&'static Slot> = OnceLock::new();
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

impl Mapping {
    pub(crate) fn new(file: &File) -> io::Result<Self> {
        PREVIOUS.get_or_init(install);
        // SAFETY: the mapping is read-only. Another process can change its bytes, so they are only
        // ever copied or taken as numbers, and the loader discards the result if the file changed.
        let map = unsafe { Mmap::map(file) }?;
        let slot = Slot::take();
        slot.has_failed.store(false, SeqCst);
        slot.length.store(map.len(), SeqCst);
        slot.start.store(map.as_ptr().addr(), SeqCst);
        Ok(Self { map, slot })
    }

    /// Whether some of what was read may have been zeros in place of the file's bytes.
    pub(crate) fn has_failed(&self) -> bool {
        self.slot.has_failed.load(SeqCst)
    }

    /// Unmaps the pages under these bytes. Reading them again is slower, but still right.
    pub(crate) fn release(&self, bytes: Range<usize>) {
        let advice = UncheckedAdvice::DontNeed;
        // SAFETY: the mapping is read-only, so a later access faults the same bytes back in. A
        // refusal costs only memory.
        _ = unsafe { self.map.unchecked_advise_range(advice, bytes.start, bytes.len()) };
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.slot.start.store(0, SeqCst);
        self.slot.is_taken.store(false, SeqCst);
    }
}

impl Slot {
    fn take() -> &'static Slot {
        let fresh = || {
            let (is_taken, start, length, has_failed, next) = Default::default();
            &*Box::leak(Box::new(Slot { is_taken, start, length, has_failed, next }))
        };
        let mut slot = *FIRST.get_or_init(fresh);
        while slot.is_taken.swap(true, SeqCst) {
            slot = slot.next.get_or_init(fresh);
        }
        slot
    }

    /// Says whether `address` is in this slot's mapping, and now reads as zero.
    fn absorb(&self, address: usize) -> bool {
        let (start, length) = (self.start.load(SeqCst), self.length.load(SeqCst));
        // The second look is for a slot that changed hands between the two loads.
        if start == 0 || address.wrapping_sub(start) >= length || self.start.load(SeqCst) != start {
            return false;
        }
        self.has_failed.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range is exactly a live mapping, since this thread was reading it.
        let zeros =
            unsafe { libc::mmap(start as *mut c_void, length, libc::PROT_READ, flags, -1, 0) };
        zeros != libc::MAP_FAILED
    }
}

/// Gives the action that it replaced.
fn install() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, both pointers are to live ones, and the handler
    // uses only atomics and system calls.
    unsafe {
        let [mut ours, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`. Its address means something for a fault,
    // which has a positive code.
    let fault = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr().addr()) };
    let mut slots = iter::successors(FIRST.get(), |slot| slot.next.get());
    if fault.is_some_and(|address| slots.any(|slot| slot.absorb(address))) {
        return;
    }
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: it restores an action that the kernel gave. A fault then happens again by itself.
    unsafe {
        libc::sigaction(signal, previous, ptr::null_mut());
        if fault.is_none() {
            libc::raise(signal);
        }
    }
}
