//! What the workers run. Each call of `multiply` returns in a new process.

use std::panic::{self, AssertUnwindSafe};

use plimsoll_tenancy::sandbox::Sandbox;
use plimsoll_tenancy::worker::Link;
use plimsoll_text::{Compiler, Grammar, Source};

use super::wire::{self, Step};
use super::{CHOICE_BYTES, COMPILE_BYTES};

pub(super) fn run(mut link: Link, is_sandboxed: bool) {
    if is_sandboxed {
        let nothing = Sandbox::default();
        nothing.enter(nothing.prepare());
    } else {
        plimsoll_tenancy::process::disable_core_dumps();
    }
    let lexicon = link.receive();
    // A server that is never sent a schema never indexes its vocabulary.
    link.wait();
    let lexicon = wire::read_lexicon(&{ lexicon });
    let (compiler, words) = (Compiler::new(&lexicon), lexicon.words.len().div_ceil(32));
    drop(lexicon);
    if let Ok(compiler) = &compiler {
        // The libraries' tables are then built once, and not in every copy.
        _ = compiler.compile(&Source { lark: "start: %json {}".into(), schemas: Vec::new() });
    }
    // That has installed llguidance's hook, which would spend a request's memory on a backtrace.
    panic::set_hook(Box::new(|_| {}));
    if link.mark_memory().is_err() {
        return;
    }

    link.multiply();
    link.limit_memory(COMPILE_BYTES);
    let source = wire::read_source(&link.receive());
    let mut grammar = None;
    answer(&mut link, || {
        let compiled = compiler.as_ref()?.compile(&{ source })?;
        next(grammar.insert(compiled), words)
    });
    let Some(mut grammar) = grammar else { return };

    link.multiply();
    link.limit_memory(COMPILE_BYTES + CHOICE_BYTES);
    loop {
        let (tokens, needs_mask) = wire::read_tokens(&link.receive());
        answer(&mut link, || {
            for token in tokens {
                if grammar.accept(token)? {
                    return Ok(Step::Complete);
                }
            }
            if needs_mask { next(&mut grammar, words) } else { Ok(Step::Next([].into())) }
        });
    }
}

fn next(grammar: &mut Grammar, words: usize) -> Result<Step, String> {
    let mut mask = vec![0; words];
    grammar.mask(&mut mask)?;
    Ok(Step::Next(mask.into()))
}

fn answer(link: &mut Link, work: impl FnOnce() -> Result<Step, String>) {
    let step = panic::catch_unwind(AssertUnwindSafe(work));
    link.reply(&wire::write_step(&step.unwrap_or_else(|_| Err("it could not be compiled".into()))));
}
