//! Finds the PTX that `-lineinfo` leaves in a cubin, and the registers that each kernel needs.

use std::collections::HashMap;

use crate::error::{Code, Result};

pub const MAGIC: &[u8] = b"\x7fELF";
pub const HEADER_BYTES: usize = 64;
const SYMBOL_BYTES: usize = 24;
/// In `.nv.info`: the format of a record that carries a length, and the register-count attribute.
const SIZED_RECORD: usize = 0x04;
const REGISTER_COUNT: usize = 0x2f;

/// What a module is made from.
#[derive(Default)]
pub struct Image {
    pub ptx: String,
    /// Hardware registers a thread, by kernel name. Empty for a module loaded as PTX text.
    pub registers: HashMap<String, u32>,
}

/// A little-endian field of `width` bytes.
fn field(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    let field = bytes.get(at..at.checked_add(width)?)?;
    Some(field.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn name_at(strings: &[u8], at: usize) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(strings.get(at..)?).ok()?.to_str().ok()
}

/// The file's length up to the end of its section headers, which follow the sections. The driver
/// API passes no length.
pub fn length(header: &[u8]) -> Option<usize> {
    field(header, 0x28, 8)?.checked_add(field(header, 0x3a, 2)? * field(header, 0x3c, 2)?)
}

fn sections(elf: &[u8]) -> Option<HashMap<&str, &[u8]>> {
    let headers = elf.get(field(elf, 0x28, 8)?..)?.chunks_exact(field(elf, 0x3a, 2)?.max(1));
    let body = |header: &[u8]| elf.get(field(header, 0x18, 8)?..)?.get(..field(header, 0x20, 8)?);
    let names = body(headers.clone().nth(field(elf, 0x3e, 2)?)?)?;
    Some(headers.filter_map(|h| Some((name_at(names, field(h, 0, 4)?)?, body(h)?))).collect())
}

fn register_counts(sections: &HashMap<&str, &[u8]>) -> Option<HashMap<String, u32>> {
    let mut info = *sections.get(".nv.info")?;
    let mut counts = HashMap::new();
    while !info.is_empty() {
        let payload = if field(info, 0, 1)? == SIZED_RECORD { field(info, 2, 2)? } else { 0 };
        if field(info, 1, 1)? == REGISTER_COUNT {
            let name = field(sections.get(".symtab")?, field(info, 4, 4)? * SYMBOL_BYTES, 4)?;
            let name = name_at(sections.get(".strtab")?, name)?;
            counts.insert(name.to_owned(), field(info, 8, 4)? as u32);
        }
        info = info.get(4 + payload..)?;
    }
    Some(counts)
}

pub fn read(elf: &[u8]) -> Result<Image> {
    let malformed = || Code::InvalidImage.because("the cubin is malformed");
    let sections = sections(elf).ok_or_else(malformed)?;
    let ptx = sections.get(".nv_debug_ptx_txt").ok_or_else(|| {
        Code::InvalidImage.because("the cubin holds no PTX: compile it with -lineinfo")
    })?;
    Ok(Image {
        ptx: String::from_utf8_lossy(ptx).replace('\0', "\n"),
        registers: register_counts(&sections).ok_or_else(malformed)?,
    })
}
