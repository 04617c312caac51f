//! Zeroed memory that costs nothing until it is touched.

use std::ops::{Deref, DerefMut, Range};

/// A multiple of every host's page size, and large enough to be worth a system call.
const DISCARD_UNIT: usize = 1 << 20;

pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping owns its pages, as a `Vec` would.
unsafe impl Send for Mapping {}

impl Mapping {
    pub fn new(len: usize) -> Option<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping disturbs no existing memory.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start.cast(), len })
    }

    /// Zeroes a range, handing its whole pages back to the system rather than writing them.
    pub fn zero(&mut self, range: Range<usize>) {
        let whole =
            range.start.next_multiple_of(DISCARD_UNIT)..range.end / DISCARD_UNIT * DISCARD_UNIT;
        let discarded = !whole.is_empty() && {
            let pages = &mut self[whole.clone()];
            // SAFETY: `pages` are whole pages of this private mapping, which then read as zero.
            unsafe {
                libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_DONTNEED) == 0
            }
        };
        if discarded {
            self[range.start..whole.start].fill(0);
            self[whole.end..range.end].fill(0);
        } else {
            self[range].fill(0);
        }
    }
}

impl Deref for Mapping {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: `len` readable bytes stay mapped until the drop.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Mapping {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `len` writable bytes stay mapped until the drop.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it remains.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}
