//! `generate`: one chat reply, streamed to the terminal.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use plimsoll_engine::{Event, Finish, Request, Sampling, Tenant};
use plimsoll_text::{Chat, Detokenizer};

use super::flags;
use crate::deployment::Deployment;
use crate::model::{LoadOptions, Model};

#[derive(clap::Args)]
pub struct Args {
    /// The user's message
    prompt: String,
    #[command(flatten)]
    load: flags::Load,
    /// A Jinja template to use in place of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The longest reply [default: the rest of the window]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    /// Zero is greedy [default: the checkpoint's, or else zero]
    #[arg(long)]
    temperature: Option<f32>,
    /// Makes a sampled reply repeatable
    #[arg(long)]
    seed: Option<u64>,
}

pub fn run(deployment: &Deployment, args: Args) -> Result<()> {
    let chat_template = flags::chat_template(args.chat_template.as_deref())?;
    let Model { engine, text } =
        deployment.load(&LoadOptions { chat_template, ..args.load.options() })?;
    let window = engine.info().capacity.context().0 as usize;
    let prompt = match args.raw {
        true => text.encode_prompt(&args.prompt, window)?,
        false => text.encode_chat(&Chat::user(&args.prompt), window)?,
    };

    let (defaults, plain) = (&text.defaults, Sampling::default());
    let max_tokens = args.max_tokens.unwrap_or(window.saturating_sub(prompt.len()).max(1) as u32);
    let sampling = Sampling {
        temperature: args.temperature.or(defaults.temperature).unwrap_or(plain.temperature),
        top_k: defaults.top_k.unwrap_or(plain.top_k),
        top_p: defaults.top_p.unwrap_or(plain.top_p),
        min_p: defaults.min_p.unwrap_or(plain.min_p),
        repetition_penalty: defaults.repetition_penalty.unwrap_or(plain.repetition_penalty),
        seed: args.seed.map_or_else(getrandom::u64, Ok).map_err(|error| anyhow!("{error}"))?,
        ..plain
    };
    let stop_tokens = defaults.eos.clone();
    let request =
        Request { prompt: prompt.into(), max_tokens, sampling, stop_tokens, ..Request::default() };

    let tokenizer = &text.tokenizer;
    let mut detokenizer =
        if args.raw { Detokenizer::continuation() } else { text.unparsed_reply() };
    for event in engine.run(&Tenant::named("terminal"), request)? {
        let mut piece = String::new();
        match event {
            Event::Token(token) if !defaults.eos.contains(&token.id) => {
                detokenizer.push(tokenizer, token.id, &mut piece);
                show(&piece)?;
            }
            Event::Ended(ended) => {
                detokenizer.finish(&mut piece);
                show(&(piece + "\n"))?;
                if ended.outcome? == Finish::Length {
                    eprintln!("(cut off after {max_tokens} tokens)");
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// A model's text must not be able to send commands to the terminal.
fn show(piece: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let is_command = |letter: char| letter.is_control() && !"\n\t".contains(letter);
    if io::IsTerminal::is_terminal(&out) {
        out.write_all(piece.replace(is_command, "\u{fffd}").as_bytes())?;
    } else {
        out.write_all(piece.as_bytes())?;
    }
    out.flush()
}
