//! Places in a text, as editors count them.

/// Both count from zero. They are the same in a file and in its decoded text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: u32,
    /// In UTF-16 units.
    pub column: u32,
}

pub type Range = std::ops::Range<Position>;

impl Position {
    /// The position of a byte of `text`, whose lines end in `\n`.
    pub fn at(text: &str, offset: usize) -> Position {
        let before = &text[..offset];
        let last = before.rsplit('\n').next().unwrap_or(before);
        let (line, column) = (before.matches('\n').count(), last.encode_utf16().count());
        Position { line: line as u32, column: column as u32 }
    }

    /// A position beyond its line is that line's end.
    pub(crate) fn offset(self, text: &str) -> usize {
        let start: usize = text.split_inclusive('\n').take(self.line as usize).map(str::len).sum();
        let mut units = 0;
        let before = text[start..].chars().take_while(|&found| {
            units += found.len_utf16();
            found != '\n' && units <= self.column as usize
        });
        start + before.map(char::len_utf8).sum::<usize>()
    }
}
