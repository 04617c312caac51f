//! The pass before the parser. It finds comments, and refuses what would make the parser recurse
//! deeply or blame the wrong line: stray characters, open strings and unbalanced brackets.

use crate::diagnostic::{Diagnostic, Kind, Report};
use crate::source::Span;

/// How deeply brackets may nest. A real spec needs five levels.
const MAX_DEPTH: usize = 16;

/// Returns the comments, or `None` if it reported an error.
pub(super) fn scan(file: usize, text: &str, report: &Report) -> Option<Vec<Span>> {
    let mut scanner = Scanner::new(file, report);
    let mut offset = 0;
    for line in text.split('\n') {
        if let Err(error) = scanner.line(line, offset) {
            // After a broken line, an unbalanced bracket says nothing new.
            if !scanner.failed {
                report.add(*error);
            }
            return None;
        }
        offset += line.len() + 1;
    }
    if let (Some(&(bracket, span)), false) = (scanner.open.last(), scanner.failed) {
        report.add(never_closed(bracket, span));
        return None;
    }
    (!scanner.failed).then_some(scanner.comments)
}

/// The brackets that would close those which `text` leaves open.
pub(crate) fn closers(text: &str) -> String {
    let report = Report::default();
    let mut scanner = Scanner::new(0, &report);
    text.split('\n').for_each(|line| _ = scanner.line(line, 0));
    let closer = |&(bracket, _): &(char, Span)| match bracket {
        '{' => '}',
        '(' => ')',
        _ => ']',
    };
    scanner.open.iter().rev().map(closer).collect()
}

struct Scanner<'a> {
    file: usize,
    report: &'a Report,
    open: Vec<(char, Span)>,
    comments: Vec<Span>,
    failed: bool,
}

impl<'a> Scanner<'a> {
    fn new(file: usize, report: &'a Report) -> Scanner<'a> {
        Scanner { file, report, open: Vec::new(), comments: Vec::new(), failed: false }
    }

    /// Reports a line's first fault. An error ends the whole scan.
    fn line(&mut self, line: &str, offset: usize) -> Result<(), Box<Diagnostic>> {
        let file = self.file;
        let span_of = |at: usize, found: char| Span {
            file,
            start: offset + at,
            end: offset + at + found.len_utf8(),
        };
        if let Some((at, found)) = line.char_indices().find(|&(_, found)| is_hidden(found)) {
            self.fail(stray(found, span_of(at, found)));
            return Ok(());
        }
        let mut string: Option<Span> = None;
        let mut characters = line.char_indices();
        while let Some((at, found)) = characters.next() {
            let span = span_of(at, found);
            match (found, string) {
                ('"', None) => string = Some(span),
                ('"', Some(_)) => string = None,
                ('\\', Some(_)) => {
                    if !matches!(characters.next(), Some((_, '"' | '\\'))) {
                        let help = r#"the escapes are `\"` and `\\`; write paths with `/`"#;
                        self.fail(syntax(span, "a string holds an unknown escape").help(help));
                        return Ok(());
                    }
                }
                (_, Some(_)) => {}
                ('#', None) => {
                    self.comments.push(Span { end: offset + line.len(), ..span });
                    break;
                }
                ('{' | '(' | '[', None) if self.open.len() == MAX_DEPTH => {
                    let title = format!("brackets nest more than {MAX_DEPTH} deep");
                    return Err(Diagnostic::new(Kind::Limit, span, title).into());
                }
                ('{' | '(' | '[', None) => self.open.push((found, span)),
                ('}' | ')' | ']', None) => self.close(found, span)?,
                ('\u{a0}' | '\u{202f}', None) => {}
                (_, None) if found.is_ascii() => {}
                (_, None) => {
                    self.fail(stray(found, span));
                    return Ok(());
                }
            }
        }
        match (string, line.char_indices().rfind(|&(_, found)| is_curly(found))) {
            (Some(_), Some((at, found))) => self.fail(stray(found, span_of(at, found))),
            (Some(span), None) => self.fail(syntax(span, "this string is not closed on its line")),
            (None, _) => {}
        }
        Ok(())
    }

    fn close(&mut self, found: char, span: Span) -> Result<(), Box<Diagnostic>> {
        match (self.open.pop(), found) {
            (Some(('{', _)), '}') | (Some(('(', _)), ')') | (Some(('[', _)), ']') => Ok(()),
            (Some(('{', _)) | None, _) => {
                Err(syntax(span, format!("this `{found}` closes nothing")).into())
            }
            (Some((bracket, opened)), _) => {
                Err(never_closed(bracket, opened).also(span, "still open here").into())
            }
        }
    }

    fn fail(&mut self, error: Diagnostic) {
        self.report.add(error);
        self.failed = true;
    }
}

/// Characters that could make a file look unlike what it says, wherever they are.
fn is_hidden(found: char) -> bool {
    (found.is_control() && found != '\t')
        || matches!(found, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn is_curly(found: char) -> bool {
    matches!(found, '“' | '”' | '„' | '‘' | '’' | '«' | '»')
}

fn stray(found: char, span: Span) -> Diagnostic {
    if is_curly(found) {
        return syntax(span, format!("`{found}` is a curly quote"))
            .help("write strings between straight quotes: `\"`");
    }
    let code = format!("U+{:04X}", u32::from(found));
    match found {
        '×' => syntax(span, "`×` is not the language's multiplication sign").help("write `*`"),
        _ if is_hidden(found) => syntax(span, format!("a spec cannot hold the character {code}")),
        _ => syntax(span, format!("`{found}` ({code}) may appear only in a string or a comment")),
    }
}

fn never_closed(bracket: char, span: Span) -> Diagnostic {
    syntax(span, format!("this `{bracket}` is never closed"))
}

fn syntax(span: Span, title: impl Into<String>) -> Diagnostic {
    Diagnostic::new(Kind::Syntax, span, title)
}
