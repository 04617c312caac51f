//! Reads a body like `{x:1,y:[QUOTEaQUOTE]}`, and writes it as JSON.

use super::calls::Step;
use super::json::Nesting;
use super::seeker::Unread;
use super::syntax::RelaxedSyntax;
use super::values;

#[derive(Clone, Default)]
pub(super) struct Relaxed {
    /// The opening brackets that have not been closed.
    open: Vec<char>,
    expects_key: bool,
    in_string: bool,
    /// A bare word, or what may be the end of a string.
    held: String,
    /// Follows a word that is in JSON's own quotes.
    nesting: Nesting,
}

impl Relaxed {
    pub fn push(
        &mut self,
        next: char,
        syntax: &RelaxedSyntax,
        unread: &mut Unread,
        out: &mut String,
    ) -> Step {
        if self.in_string {
            self.held.push(next);
            self.in_string = !values::release(&mut self.held, "", &syntax.quote, out);
            return Step::More;
        }
        let is_free = !self.nesting.quoted;
        match next {
            _ if self.held.is_empty() && next.is_ascii_whitespace() => {}
            _ if self.open.is_empty() && next != '{' => {
                unread.put_char(next);
                return Step::Broken;
            }
            '{' | '[' if self.held.is_empty() => {
                self.open.push(next);
                self.expects_key = next == '{';
                out.push(next);
            }
            ':' if is_free && self.expects_key => {
                self.end_word(out);
                self.expects_key = false;
                out.push_str(": ");
            }
            ',' if is_free => {
                self.end_word(out);
                self.expects_key = self.open.last() == Some(&'{');
                out.push_str(", ");
            }
            '}' | ']' if is_free => {
                self.end_word(out);
                self.open.pop();
                self.expects_key = false;
                out.push(next);
                return if self.open.is_empty() { Step::Whole } else { Step::More };
            }
            _ => return self.lengthen(next, syntax, unread, out),
        }
        Step::More
    }

    /// The end of the arguments, if the reply ends here.
    pub fn held(self) -> String {
        if self.in_string { values::escaped(&self.held) } else { self.held }
    }

    fn lengthen(
        &mut self,
        next: char,
        syntax: &RelaxedSyntax,
        unread: &mut Unread,
        out: &mut String,
    ) -> Step {
        self.held.push(next);
        if self.held.starts_with('"') {
            self.nesting.push(next);
        }
        if self.held == syntax.quote {
            self.held.clear();
            self.in_string = true;
            out.push('"');
        } else if let Some(word) = self.held.strip_suffix(&*syntax.tail) {
            out.push_str(word);
            unread.put(&syntax.tail);
            return Step::Broken;
        }
        Step::More
    }

    fn end_word(&mut self, out: &mut String) {
        match std::mem::take(&mut self.held).trim_ascii_end() {
            "" => {}
            key if self.expects_key && !key.starts_with('"') => out.push_str(&values::quoted(key)),
            word => out.push_str(&values::literal(word)),
        }
    }
}
