//! The JSON-lines record of what the driver did, for tests that watch another process.

use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::error::{Code, Result};

/// Opened at `cuInit`, before a server confines itself, and written a whole line at a time.
pub struct Trace(Option<File>);

impl Trace {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let file = File::options().create(true).append(true).open(path);
            file.map_err(|error| {
                Code::InvalidValue.because(format!("cannot open {}: {error}", path.display()))
            })
        };
        path.map(open).transpose().map(Self)
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// `fields` are further JSON members, each with its leading comma.
    pub fn record(&mut self, device: usize, event: &str, fields: Arguments<'_>) {
        let Some(file) = &mut self.0 else { return };
        let line = format!("{{\"event\":\"{event}\",\"device\":{device}{fields}}}\n");
        if let Err(error) = file.write_all(line.as_bytes()) {
            crate::say(&format!("the trace ends here: {error}"));
            self.0 = None;
        }
    }
}
