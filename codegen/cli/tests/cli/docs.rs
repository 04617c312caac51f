//! The documentation's examples. A block marked `plim NAME` is saved under that name, and one
//! marked `console` is run. In its output, `…` stands for the rest of a line or for whole lines.

use super::*;

#[test]
fn the_tutorial_happens_as_written() {
    assert!(follow(&Shell::new(), "docs/tutorial.md") >= 5);
}

#[test]
fn the_references_examples_pass() {
    let shell = Shell::new();
    follow(&shell, "docs/spec.md");
    assert_eq!(shell.ok("plimsoll check deployment.plim"), "deployment.plim: ok (chat, gpu)\n");
}

/// Returns the number of commands that it ran.
fn follow(shell: &Shell, page: &str) -> usize {
    let text = fs::read_to_string(repository().join(page)).unwrap();
    let mut commands = 0;
    for block in text.split("```").skip(1).step_by(2) {
        let (marker, body) = block.split_once('\n').unwrap();
        if let Some(name) = marker.strip_prefix("plim ") {
            shell.write(name, body);
            shell.ok(&format!("plimsoll fmt --check {name}"));
        } else if marker == "console" {
            for exchange in format!("\n{body}").split("\n$ ").skip(1) {
                let mut lines = exchange.lines();
                let command = lines.next().unwrap();
                let output = shell.run(&format!("exec 2>&1; {command}")).stdout;
                let (shown, printed): (Vec<_>, Vec<_>) =
                    (lines.collect(), output.lines().collect());
                assert!(agree(&shown, &printed), "{page}: `{command}` prints:\n{output}");
                commands += 1;
            }
        }
    }
    commands
}

fn agree(shown: &[&str], printed: &[&str]) -> bool {
    match (shown, printed) {
        (["…", rest @ ..], _) => {
            (0..=printed.len()).any(|skipped| agree(rest, &printed[skipped..]))
        }
        ([line, rest @ ..], [actual, more @ ..]) => {
            let is_same =
                line.strip_suffix('…').map_or(line == actual, |start| actual.starts_with(start));
            is_same && agree(rest, more)
        }
        _ => shown.is_empty() && printed.is_empty(),
    }
}
