//! `audit` on the released log and on small written ones. `test_audit.py` has real servers'.

use serde_json::json;

use super::*;

const RELEASED: &str = "tests/released/a8805ac/audit.jsonl";

fn at(second: u32) -> String {
    format!("2026-12-25T{:02}:{:02}:{:02}Z", second / 3_600, second / 60 % 60, second % 60)
}

/// One run's lines, from `SECOND EVENT [TENANT [ADMITTED]]` between commas. A request's id is the
/// time of its admission. `hold`, `cancelled` and `rejected` are kinds of `end`.
fn log(worker: &str, run: &str, story: &str) -> Vec<String> {
    let line = |(index, words): (usize, &str)| {
        let words: Vec<_> = words.split_whitespace().collect();
        let (time, event) = (at(words[0].parse().unwrap()), words[1]);
        let id = words.get(3).map_or(time.clone(), |second| at(second.parse().unwrap()));
        let mut record = json!({ "v": 1, "time": time, "event": event });
        if let Some(tenant) = words.get(2) {
            (record["tenant"], record["id"]) = (json!(tenant), json!(id));
        }
        match event {
            "start" => record["serving"] = json!({ "fingerprint": worker, "cache_seconds": 300 }),
            "gap" => record["lost"] = 3.into(),
            "end" | "hold" | "cancelled" | "rejected" => {
                let ending = json!({
                    "event": "end",
                    "admitted": id,
                    "outcome": if words[1].len() > 4 { event } else { "stop" },
                    "prompt_tokens": 100,
                    "cached_tokens": 16,
                    "completion_tokens": if event == "rejected" { 0 } else { 7 },
                    "hold_seconds": (event == "hold").then_some(60),
                });
                record.as_object_mut().unwrap().extend(ending.as_object().unwrap().clone());
            }
            _ => {}
        }
        (record["worker"], record["run"], record["seq"]) =
            (json!(worker), json!(run), json!(index + 1));
        format!("{record}\n")
    };
    story.split(',').enumerate().map(line).collect()
}

/// Each tenant with its reasons, and then the kinds of doubt. The lines' order must not matter.
fn exposure(lines: &[String], from: u32, to: u32) -> String {
    let shell = Shell::new();
    let ask = |text: String| {
        shell.write("log", &text);
        summary(&shell.ok(&format!(
            "plimsoll audit exposure log --from {} --to {} --json",
            at(from),
            at(to)
        )))
    };
    let found = ask(lines.concat());
    if lines.iter().all(|line| line.ends_with("}\n")) {
        assert_eq!(ask(lines.iter().rev().chain(lines).cloned().collect()), found);
    }
    found
}

fn summary(report: &str) -> String {
    let report = json(report);
    let all = |key: &str| report[key].as_array().unwrap().iter();
    let tenants = all("tenants").map(|it| format!("{}{}", it["tenant"], it["reasons"]));
    let doubts = all("doubts").map(|it| format!("?{}", it["kind"]));
    tenants.chain(doubts).collect::<Vec<_>>().join(" ").replace('"', "")
}

#[test]
fn text_is_in_a_pool_from_its_admission_until_it_is_cleared_or_the_run_is_over() {
    let first = "0 start, 10 admit a, 20 end a 10, 30 admit b, 31 hold b 30, 40 admit c, \
                 320 cleared a, 400 cleared b";
    let lines = [log("w", "1", first), log("w", "2", "500 start, 600 stop")].concat();
    for (from, to, expected) in [
        (1, 9, ""),
        (1, 10, "a[in_flight]"),
        (15, 25, "a[in_flight,cached]"),
        (35, 35, "a[cached] b[held,cached]"),
        (320, 320, "a[cached] b[cached] c[never_ended]"),
        (321, 322, "b[cached] c[never_ended]"),
        (450, 460, "c[never_ended] ?no_stop"),
        (501, 600, ""),
        (501, 700, "?uncovered"),
    ] {
        assert_eq!(exposure(&lines, from, to), expected, "from {from} to {to}");
    }
}

#[test]
fn neither_a_namesake_nor_a_clock_set_back_hides_a_tenant() {
    let namesakes =
        [log("w", "1", "0 start, 1 admit a, 90 canary"), log("w", "2", "5 start, 80 stop")];
    assert_eq!(exposure(&namesakes.concat(), 50, 50), "a[never_ended]");
    let story = "0 start, 1 admit a, 2 end a 1, 30 cleared a, 20 admit a, 21 end a 20, 90 stop";
    assert_eq!(exposure(&log("w", "1", story), 50, 50), "a[cached]");
}

#[test]
fn a_gap_names_whoever_it_could_hide_and_is_reported() {
    let story = "0 start, 1 admit a, 2 end a 1, 3 cleared a, 10 admit b, 11 end b 10, 12 canary, \
                 1000 cleared b, 2000 stop";
    let whole = log("w", "1", story);
    let holed = [&whole[..4], &whole[6..]].concat();
    assert_eq!(exposure(&holed, 20, 20), "a[gap] b[gap] ?missing");
    assert_eq!(exposure(&holed, 900, 900), "b[gap] ?missing");
    assert_eq!(exposure(&holed, 1_500, 1_500), "?missing");
    assert_eq!(exposure(&holed, 2, 2), "a[in_flight,cached]");

    let cut = [&whole[..4], &[whole[4][..30].into()]].concat();
    assert_eq!(exposure(&cut, 20, 20), "a[gap] ?damaged ?cut");
    let written_on = [cut, log("w", "2", "15 start, 16 admit c")].concat();
    assert_eq!(exposure(&written_on, 16, 16), "c[never_ended] ?damaged ?no_stop");
    let lost = log("w", "1", "0 start, 1 admit a, 2 end a 1, 3 cleared a, 9 gap, 90 stop");
    assert_eq!(exposure(&lost, 20, 20), "a[gap] ?lost");

    for (when, expected) in [(60, "a[gap] ?lost"), (800, "?lost")] {
        let story = format!(
            "0 start, 1 admit a, 2 end a 1, 3 cleared a, 9 gap, {when} quarantine, 2000 stop"
        );
        assert_eq!(exposure(&log("w", "1", &story), 1_500, 1_500), expected);
    }
    let apart = [log("w", "1", "0 start, 10 stop"), log("w", "3", "100 start, 110 stop")].concat();
    assert_eq!(exposure(&apart, 50, 50), "?uncovered");
    assert_eq!(exposure(&apart, 5, 200), "?uncovered ?uncovered");
    assert_eq!(exposure(&apart, 100, 110), "");
}

#[test]
fn a_fingerprint_chooses_runs_and_a_wrong_one_is_an_error() {
    let shell = Shell::new();
    shell.write(
        "log",
        &[log("f1", "1", "0 start, 1 admit a"), log("f2", "2", "0 start, 1 admit b")]
            .concat()
            .concat(),
    );
    let ask =
        format!("plimsoll audit exposure log --from {0} --to {0} --json --fingerprint", at(1));
    assert_eq!(summary(&shell.ok(&format!("{ask} F2"))), "b[never_ended] ?no_stop");
    shell.refused(&format!("{ask} f3"), r#"the logs have ["f1", "f2"]"#);
}

#[test]
fn usage_counts_what_was_served_once_and_periods_add_up() {
    let shell = Shell::new();
    let story =
        "0 start, 10 end a 1, 20 end a 2, 21 rejected a 3, 22 hold a 4, 23 cancelled a 5, 30 stop";
    let ordinary = "{\"timestamp\":\"\",\"level\":\"INFO\"}\n";
    shell.write("log", &(log("w", "1", story).join(ordinary) + "\n"));
    shell.write("loading", ordinary);
    let row = |flags: &str| {
        let outcome =
            shell.run(&format!("cat log | plimsoll audit usage log loading - --csv {flags}"));
        assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
        outcome.stdout.lines().nth(1).unwrap().to_string()
    };
    assert_eq!(row(""), "a,2,200,32,14,1,100,7");
    assert_eq!(row("--to 2026-12-25T00:00:20"), "a,1,100,16,7,0,0,0");
    assert_eq!(row("--from 2026-12-25T01:00:20+01:00"), "a,1,100,16,7,1,100,7");
}

#[test]
fn names_stay_text_in_a_spreadsheet_and_on_a_terminal() {
    let shell = Shell::new();
    let names = ["+1", "-2+3", "007", "=cmd|\"x\"", "@SUM(A1)", "a\u{1b}[2J\u{202e}", "plain"];
    let story: Vec<_> = names.iter().map(|name| format!("1 end {name} 0")).collect();
    shell.write("log", &log("w\u{1b}", "1", &story.join(",")).concat());
    let csv = shell.ok("plimsoll audit usage log --csv");
    let cells: Vec<_> = csv.lines().skip(1).map(|line| line.split(',').next().unwrap()).collect();
    let escaped = r"a\u{1b}[2J\u{202e}";
    assert_eq!(cells, ["'+1", "'-2+3", "'007", r#""'=cmd|""x""""#, "'@SUM(A1)", escaped, "plain"]);
    for question in ["usage log".into(), format!("exposure log --from {} --to {}", at(0), at(9))] {
        let shown = shell.ok(&format!("plimsoll audit {question} 2>&1"));
        assert!(
            shown.contains(escaped) && shown.is_ascii() && !shown.contains('\u{1b}'),
            "{shown}"
        );
    }
    let exact = json(&shell.ok("plimsoll audit usage log --json"));
    assert!(
        names.iter().enumerate().all(|(index, name)| exact["tenants"][index]["tenant"] == *name)
    );
}

#[test]
fn the_released_log_is_read() {
    let shell = Shell::new();
    let csv = shell.ok(&format!("plimsoll audit usage {RELEASED} ./{RELEASED} --csv"));
    assert!(csv.ends_with("\nacme,2,66,32,10,0,0,0\nbolt,1,33,0,5,0,0,0\n"), "{csv}");
    let ask =
        |lines: u32, time: &str, flags: &str| {
            let period = format!("--from 2026-12-25T{time} --to 2026-12-25T{time} {flags}");
            summary(&shell.ok(&format!(
                "head -{lines} {RELEASED} | plimsoll audit exposure - {period} --json"
            )))
        };
    assert_eq!(ask(8, "11:13:56.703", ""), "acme[cached] bolt[in_flight] ?assumed");
    assert_eq!(ask(8, "11:18", ""), "acme[cached] bolt[cached] ?uncovered ?assumed");
    assert_eq!(ask(8, "11:18", "--assume-cached 60"), "?uncovered ?assumed");
    assert_eq!(ask(5, "12:00", ""), "bolt[never_ended] ?uncovered ?assumed");
}

#[test]
fn what_is_no_log_or_no_time_is_refused_by_name() {
    let shell = Shell::new();
    shell.refused("plimsoll audit usage gone", "cannot read gone");
    shell.refused("plimsoll audit usage models", "cannot read models");
    shell.refused(&format!("gzip -c {RELEASED} > log.gz; plimsoll audit usage log.gz"), "zcat");
    shell.refused(
        "head -c 3000000 /dev/zero | plimsoll audit usage -",
        "no line is an audit record",
    );
    shell.refused("echo '{\"v\":2}' | plimsoll audit usage -", "line 1 is in format 2");
    shell.refused("plimsoll audit usage - --from 2027-01-01 --to 2026-01-01", "is after --to");
    for time in ["yesterday", "2026-12-25T04:00[Europe/Paris]"] {
        assert_eq!(shell.run(&format!("plimsoll audit usage - --from '{time}'")).code, Some(2));
    }
    assert!(shell.ok("plimsoll audit usage /dev/null 2>&1").contains("the logs have no records"));
}
