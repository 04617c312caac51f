//! Memory that is reserved at start-up, and the views of it that threads share.

use std::marker::PhantomData;

use memmap2::{MmapOptions, MmapRaw};
use plimsoll_cpu_layout::{LINE, lines};

use crate::Error;

/// Zeroed, page-aligned memory that becomes resident when it is touched.
pub struct Region {
    map: MmapRaw,
    bytes: usize,
}

impl Region {
    /// A region that is used sparsely.
    pub fn new(what: &'static str, bytes: usize) -> Result<Region, Error> {
        let map = MmapOptions::new().len(bytes.max(1)).map_anon();
        let map = map.map_err(|cause| Error::Memory { what, bytes, cause })?;
        Ok(Region { map: map.into(), bytes })
    }

    /// A region that is streamed through, on huge pages if the kernel grants them.
    pub fn huge(what: &'static str, bytes: usize) -> Result<Region, Error> {
        let region = Region::new(what, bytes)?;
        #[cfg(target_os = "linux")]
        let _ = region.map.advise(memmap2::Advice::HugePage);
        Ok(region)
    }

    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The `bytes` from `offset`, which is a multiple of the cache line.
    ///
    /// # Safety
    /// Nothing else uses that part while the result, or anything taken from it, lives.
    pub unsafe fn part(&self, offset: usize, bytes: usize) -> Scratch<'_> {
        assert!(offset + bytes <= self.bytes, "a part lies outside its region");
        Scratch { next: self.start().wrapping_add(offset), left: bytes, region: PhantomData }
    }
}

/// A type for which any bits are a value.
pub trait Plain: Copy {}
impl Plain for f32 {}
impl Plain for u32 {}
impl Plain for u64 {}

/// Exclusive scratch, handed out from its start. It holds whatever was last left there.
pub struct Scratch<'a> {
    next: *mut u8,
    left: usize,
    region: PhantomData<&'a mut [u8]>,
}

impl<'a> Scratch<'a> {
    /// `count` values, starting on a cache line.
    #[inline]
    pub fn take<T: Plain>(&mut self, count: usize) -> &'a mut [T] {
        let bytes = lines(count * size_of::<T>());
        self.left = self.left.checked_sub(bytes).expect("an op needs more scratch than it planned");
        let start = self.next;
        self.next = start.wrapping_add(bytes);
        // SAFETY: the bytes are aligned, inside this scratch, and not handed out again.
        unsafe { std::slice::from_raw_parts_mut(start.cast(), count) }
    }

    /// All that is left.
    #[inline]
    pub fn rest<T: Plain>(mut self) -> &'a mut [T] {
        self.take(self.left / LINE * LINE / size_of::<T>())
    }

    /// The rest, for a while: what is taken from it is free again afterwards.
    #[inline]
    pub fn borrow(&mut self) -> Scratch<'_> {
        Scratch { next: self.next, left: self.left, region: PhantomData }
    }
}

/// Rows of `width` values, `stride` apart, in memory that outlives every step.
#[derive(Clone, Copy)]
pub struct Rows<T> {
    pub start: *mut T,
    pub stride: usize,
    pub width: usize,
}

// SAFETY: it is only an address; whoever dereferences it answers for exclusive access.
unsafe impl<T> Send for Rows<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Rows<T> {}

impl<T> Rows<T> {
    /// `values`, as consecutive rows.
    pub fn over(values: &mut [T], width: usize) -> Rows<T> {
        Rows { start: values.as_mut_ptr(), stride: width, width }
    }

    #[inline]
    pub fn at(&self, row: usize, column: usize) -> *mut T {
        self.start.wrapping_add(row * self.stride + column)
    }

    /// The same rows, from `row` on.
    #[inline]
    pub fn skip(self, row: usize) -> Rows<T> {
        Rows { start: self.at(row, 0), ..self }
    }

    /// The `index`th group of `width` columns.
    #[inline]
    pub fn columns(self, index: usize, width: usize) -> Rows<T> {
        assert!((index + 1) * width <= self.width, "columns lie outside their rows");
        Rows { start: self.at(0, index * width), width, ..self }
    }

    /// # Safety
    /// The row exists, and nothing writes it while the result lives.
    #[inline]
    pub unsafe fn read<'a>(&self, row: usize) -> &'a [T] {
        // SAFETY: the caller's contract.
        unsafe { std::slice::from_raw_parts(self.at(row, 0), self.width) }
    }

    /// # Safety
    /// The row exists, and nothing else uses it while the result lives.
    #[inline]
    pub unsafe fn write<'a>(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller's contract.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0), self.width) }
    }
}
