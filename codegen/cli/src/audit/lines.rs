//! One log, a line at a time: its records, and the lines that are not records.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::record::{Event, Fields};

/// Far longer than any record. The rest of a longer line is not kept.
const MAX_LINE: u64 = 1 << 20;

const RECORD_START: &[u8] = br#"{"v":"#;

pub(super) enum Line<'a> {
    Record(&'a Fields<'a>, Event<'a>),
    /// With its number, from 1.
    Damaged(u64),
}

/// What tells a line of another format, or of the ordinary log, from a damaged one.
#[derive(Deserialize)]
struct Stranger {
    v: Option<u64>,
    level: Option<IgnoredAny>,
}

/// `-` is standard input. A container's output mixes the ordinary log in, so its lines are skipped.
pub(super) fn read(path: &Path, mut visit: impl FnMut(Line)) -> Result<()> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut source = BufReader::with_capacity(1 << 16, source);
    let (mut line, mut has_records, mut has_text) = (Vec::new(), false, false);
    for number in 1.. {
        line.clear();
        match source.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            MAX_LINE if !line.ends_with(b"\n") => _ = source.skip_until(b'\n')?,
            _ if line.trim_ascii().is_empty() => continue,
            _ => {}
        }
        has_records |= line.starts_with(RECORD_START) || RECORD_START.starts_with(&line);
        if record(&line, &mut visit) {
            has_records = true;
            continue;
        }
        match serde_json::from_slice(&line) {
            Ok(Stranger { v: None, level: Some(_) }) => continue,
            Ok(Stranger { v: Some(v), .. }) => {
                ensure!(v == 1, "line {number} is in format {v}, and this release reads format 1")
            }
            _ => {}
        }
        has_text = true;
        visit(Line::Damaged(number));
        // A new process may have written on from where a line was cut.
        if let Some(start) = line.windows(RECORD_START.len()).rposition(|it| it == RECORD_START) {
            has_records |= record(&line[start..], &mut visit);
        }
    }
    ensure!(
        has_records || !has_text,
        "no line is an audit record; give a compressed log as `<(zcat FILE)`"
    );
    Ok(())
}

/// Visits the record that `line` is, if it is one.
fn record(line: &[u8], visit: &mut impl FnMut(Line)) -> bool {
    let fields =
        str::from_utf8(line).ok().and_then(|text| serde_json::from_str::<Fields>(text).ok());
    let Some(fields) = fields.filter(|fields| fields.v == 1) else { return false };
    fields.event().map(|event| visit(Line::Record(&fields, event))).is_some()
}
