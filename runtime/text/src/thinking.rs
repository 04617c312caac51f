//! Whether a reply starts with reasoning, and how a prompt can see to it that it does not.

use crate::{Detokenizer, Text, TextError, Thinking};

/// Enough of a prompt's end for a header and some white space, even at one byte a token.
const TAIL_TOKENS: usize = 48;

impl Text {
    /// Whether the model can reason before it answers.
    pub fn reasons(&self) -> bool {
        self.reasoning.is_some()
    }

    /// Whether a reply to this encoded conversation starts with reasoning.
    pub fn thinking_after(&self, prompt: &[u32]) -> Thinking {
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        self.reasoning.map_or(Thinking::No, |format| format.after(&self.tokenizer.decode(tail)))
    }

    /// The same for a reply that continues this text of its own.
    #[doc(hidden)]
    pub fn thinking_within(&self, begun: &str) -> Thinking {
        self.reasoning.map_or(Thinking::No, |format| format.within(begun))
    }

    /// The template's variable that turns reasoning on and off.
    #[doc(hidden)]
    pub fn thinking_switch(&self) -> Option<&'static str> {
        self.template.iter().chain(&self.tool_template).find_map(|template| template.switch())
    }

    /// Writes the reasoning into an encoded conversation, as empty, and says how the reply then
    /// starts. `None` if it is the model's to decide. A reply that `may_call` is left that choice.
    #[doc(hidden)]
    pub fn skip_reasoning(
        &self,
        prompt: &mut Vec<u32>,
        may_call: bool,
    ) -> Result<Option<Thinking>, TextError> {
        let Some(format) = self.reasoning else { return Ok(Some(Thinking::No)) };
        let open = match self.thinking_after(prompt) {
            Thinking::No => return Ok(Some(Thinking::No)),
            Thinking::Yes => "",
            Thinking::Maybe if format.answer.is_empty() => return Ok(None),
            Thinking::Maybe => format.open,
        };
        let answer = if may_call { "" } else { format.answer };
        prompt.extend(self.tokenizer.encode(&[open, format.close, answer].concat(), usize::MAX)?);
        Ok(Some(self.thinking_after(prompt)))
    }

    /// For showing a reply as it is, with the markers around its reasoning.
    #[doc(hidden)]
    pub fn unparsed_reply(&self) -> Detokenizer {
        let plain = Detokenizer::reply(&self.tokenizer);
        if self.syntax.has_special_reasoning() { plain.with_special() } else { plain }
    }
}
