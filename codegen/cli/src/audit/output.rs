//! Rows for a terminal or a spreadsheet. A log's names reach neither as anything but text.

use std::ops::Range;

use anyhow::Result;

use super::doubts::Doubt;

/// The first row is the heading. The columns in `numbers` line up on the right.
pub(super) fn table(rows: &[Vec<String>], numbers: Range<usize>) -> String {
    let rows: Vec<Vec<_>> =
        rows.iter().map(|row| row.iter().map(|it| inert(it)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    let cell = |(column, text): (usize, &String)| {
        let padding = " ".repeat(widths[column] - text.chars().count());
        if numbers.contains(&column) { padding + text } else { text.clone() + &padding }
    };
    let line = |row: &Vec<String>| row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| line(row).trim_end().to_string() + "\n").collect()
}

/// A spreadsheet would take `=1+1` for a formula and `007` for a number, so a name in the first
/// column that starts with no letter gets the `'` that marks text.
pub(super) fn csv(rows: &[Vec<String>]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        let mark = if row[0].starts_with(char::is_alphabetic) { "" } else { "'" };
        writer.write_field(format!("{mark}{}", inert(&row[0])))?;
        writer.write_record(&row[1..])?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

pub(super) fn warn(doubts: &[Doubt]) {
    doubts.iter().for_each(|doubt| eprintln!("unsure: {}", inert(&doubt.words())));
}

/// `text` with whatever does not print written as an escape.
fn inert(text: &str) -> String {
    let escaped = |found: char| match found {
        '\'' | '"' => found.into(),
        _ => found.escape_debug().to_string(),
    };
    text.chars().map(escaped).collect()
}
