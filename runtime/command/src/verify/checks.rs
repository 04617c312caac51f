//! What `verify` asks, and how it judges the answers.

use std::{panic, thread};

use anyhow::{Context, Result, anyhow, ensure};

use super::client::{Answer, Client};
use super::prompts::{Prompt, Writer};

/// The smallest window in which a prompt has parts to tell apart.
const LEAST_WINDOW: usize = 32;
/// The planter's short requests that run beside the reader's.
const NEIGHBOURS: usize = 3;

/// Takes each check's name and outcome as it is known.
type Report<'a> = &'a mut dyn FnMut(&str, Result<()>);

pub(super) struct Trial<'a> {
    pub writer: Writer<'a>,
    pub anonymous: Client,
    pub planter: Client,
    pub reader: Client,
    pub window: usize,
}

impl Trial<'_> {
    /// An error means that the checks could not be made, not that one failed.
    pub fn run(&self, report: Report) -> Result<()> {
        ensure!(
            self.window >= LEAST_WINDOW,
            "a window under {LEAST_WINDOW} tokens cannot be tested"
        );
        report("a key is required", self.a_key_is_required());
        report("tenants share no cache", self.tenants_share_no_cache());
        self.within_the_window("window minus one", self.window - 1, report)?;
        self.within_the_window("full window", self.window, report)?;
        report("over the window: refused", self.over_the_window());
        Ok(())
    }

    fn reply_tokens(&self) -> usize {
        (self.window / 8).min(16)
    }

    /// Longer than a few pages, and quick.
    fn short(&self) -> usize {
        (self.window / 2).min(600)
    }

    fn a_key_is_required(&self) -> Result<()> {
        let prompt = self.writer.plain(4)?;
        let stranger = self.anonymous.with_key(self.writer.word(32).into());
        self.anonymous.refuses(&prompt, 401).context("with no key")?;
        stranger.refuses(&prompt, 401).context("with a made-up key")
    }

    fn tenants_share_no_cache(&self) -> Result<()> {
        let (prompt, tokens) = (self.writer.plain(self.short())?, self.reply_tokens());
        let first = self.planter.answer(&prompt, tokens, None)?;
        let second = self.reader.answer(&prompt, tokens, None)?;
        ensure!(
            second.cached_tokens == 0,
            "{} tokens came from another tenant's cache",
            second.cached_tokens
        );
        ensure!(first.same_as(&second), "the two tenants got different answers to one prompt");
        Ok(())
    }

    /// Checks a request whose prompt and reply make `total` tokens.
    fn within_the_window(&self, size: &str, total: usize, report: Report) -> Result<()> {
        let tokens = self.reply_tokens();
        let prompt = self.writer.plain(total - tokens)?;
        let mut answers = Vec::new();
        // A fresh salt keeps the cache out of it, so that the prompt takes recycled pages.
        let mut ask = |prompt: &Prompt| {
            let answer = self.reader.answer(prompt, tokens, Some(&self.writer.word(16)))?;
            answers.push(answer.text.clone());
            Ok(answer)
        };
        let mut report = |what, outcome| report(&format!("{size}: {what}"), outcome);
        let alone: Answer = match ask(&prompt) {
            Ok(answer) => answer,
            Err(error) => {
                report("answered", Err(error));
                return Ok(());
            }
        };

        let crowded = self.among_neighbours(|| ask(&prompt));
        let unchanged = crowded.and_then(|crowded| {
            ensure!(crowded.same_as(&alone), "the answer changed after another tenant's requests");
            Ok(())
        });
        report("unchanged by a neighbour", unchanged);

        let parts = ["first", "second", "last"];
        let whole = parts.iter().enumerate().try_for_each(|(part, name)| {
            let other = ask(&self.writer.vary(&prompt, part, parts.len())?)?;
            ensure!(!other.same_as(&alone), "the prompt's {name} third does not affect the answer");
            Ok(())
        });
        report("depends on the whole prompt", whole);

        let leaks = answers.iter().any(|text| self.writer.is_marked(text));
        let leak = anyhow!("an answer holds the other tenant's marker");
        report("holds no marked text", if leaks { Err(leak) } else { Ok(()) });
        Ok(())
    }

    /// Fills a window of pages with marked text, then runs `ask` beside more of it.
    fn among_neighbours<T>(&self, ask: impl FnOnce() -> Result<T>) -> Result<T> {
        self.plant(self.window - self.reply_tokens())?;
        thread::scope(|scope| {
            let neighbours = [(); NEIGHBOURS].map(|()| scope.spawn(|| self.plant(self.short())));
            let answer = ask();
            for neighbour in neighbours {
                neighbour.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
            }
            answer
        })
    }

    fn plant(&self, tokens: usize) -> Result<()> {
        let planted = self.planter.answer(&self.writer.marked(tokens)?, self.reply_tokens(), None);
        planted.map(drop).context("planting marked text")
    }

    fn over_the_window(&self) -> Result<()> {
        // With its one reply token, a prompt of exactly the window is over it too.
        [self.window, self.window + 1].into_iter().try_for_each(|tokens| {
            let refused = self.reader.refuses(&self.writer.plain(tokens)?, 400);
            refused.with_context(|| format!("a prompt of {tokens} tokens"))
        })
    }
}
