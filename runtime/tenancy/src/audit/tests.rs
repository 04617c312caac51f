use std::fs;
use std::io::Write;
use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};

use serde_json::{Value, json};

use super::destination::{Destination, open_file};
use super::queue::MAX_BACKLOG;
use super::record::signed;
use super::*;
use crate::lines::{Lines, Output};

fn ending() -> Ending {
    Ending { cached_tokens: 16, completion_tokens: 1, outcome: "stop", ..Ending::default() }
}

fn author() -> Author {
    Author { worker: "w".into(), run: "r".into() }
}

fn subject(id: &str) -> Subject {
    let [id, tenant, key_id, fingerprint] = [id, "a\"\nb", "k", "f"].map(String::from);
    Subject { id, tenant, key_id, fingerprint, prompt_tokens: 17, ..Subject::default() }
}

/// A disk that fills up.
struct Disk {
    bytes: Vec<u8>,
    room: usize,
}

impl Write for Disk {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match line.len().min(self.room - self.bytes.len()) {
            0 => Err(io::ErrorKind::StorageFull.into()),
            count => self.bytes.write(&line[..count]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Output for Disk {
    fn retract(&mut self, bytes: u64) -> io::Result<()> {
        self.bytes.truncate(self.bytes.len() - bytes as usize);
        Ok(())
    }
}

impl Destination for Lines<Disk> {
    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        Lines::write(self, line)
    }
}

/// A pipe that takes a line only when the test reads it.
impl Destination for mpsc::SyncSender<Vec<u8>> {
    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        self.send(line.into()).map_err(io::Error::other)
    }
}

/// A log whose writer moves only when the test says so.
fn manual<D: Destination>(destination: D, on_error: OnError) -> (AuditLog, Writer<D>) {
    let queue = Arc::<Queue>::default();
    (AuditLog { queue: queue.clone(), on_error }, Writer::new(destination, queue, author()))
}

fn disk(room: usize) -> Lines<Disk> {
    Lines::new(Disk { bytes: Vec::new(), room })
}

fn poll<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

async fn admit(log: &AuditLog, writer: &mut Writer<impl Destination>, id: &str) -> Option<Entry> {
    let (admitted, ()) = tokio::join!(biased; log.admit(subject(id)), async { writer.turn() });
    admitted.ok()
}

fn records(bytes: &[u8]) -> Vec<Value> {
    str::from_utf8(bytes).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// `admit 1`, `end 1`, and `gap REFUSED LOST REMOVED`.
fn summary(bytes: &[u8]) -> Vec<String> {
    let brief = |it: &Value| match (it["event"].as_str().unwrap(), it["id"].as_str()) {
        (event, Some(id)) => format!("{event} {id}"),
        (event, None) => format!("{event} {} {} {}", it["refused"], it["lost"], it["removed"]),
    };
    records(bytes).iter().map(brief).collect()
}

#[tokio::test]
async fn a_disk_that_fills_at_any_byte_keeps_whole_records_and_loses_no_ending() {
    let first = signed(&line(&now(), &Event::Admit(&subject("1"))), &author(), 1).len();
    for room in first..2 * first {
        let (log, mut writer) = manual(disk(room), OnError::Refuse);
        let entry = admit(&log, &mut writer, "1").await.unwrap();
        assert!(admit(&log, &mut writer, "2").await.is_none());
        entry.end(&ending()).written().await;
        writer.turn();
        assert!(log.is_refusing());
        assert_eq!(summary(&writer.destination.out.bytes), ["admit 1"]);

        writer.destination.out.room = usize::MAX;
        writer.turn();
        let _entry = admit(&log, &mut writer, "3").await.unwrap();
        let expected = ["admit 1", "end 1", "gap 1 0 0", "admit 3"];
        assert_eq!(summary(&writer.destination.out.bytes), expected);
        let numbers =
            records(&writer.destination.out.bytes).into_iter().map(|it| it["seq"].clone());
        assert!(numbers.eq(1..=4));
    }
}

#[tokio::test]
async fn the_backlog_is_bounded_and_its_losses_are_recorded() {
    let (log, mut writer) = manual(disk(0), OnError::Continue);
    for _ in 0..MAX_BACKLOG / 2 + 17 {
        drop(log.admit(subject("1")).await.unwrap());
    }
    writer.turn();
    assert_eq!(log.queue.state().unwritten(), MAX_BACKLOG as u64);
    writer.destination.out.room = usize::MAX;
    writer.turn();
    assert_eq!(summary(&writer.destination.out.bytes)[MAX_BACKLOG..], ["gap 0 34 0"]);
}

#[tokio::test]
async fn a_request_that_leaves_while_its_record_waits_has_both_records_or_neither() {
    for (is_written, expected) in [(false, &[][..]), (true, &["admit 1", "end 1"])] {
        let (log, mut writer) = manual(disk(usize::MAX), OnError::Refuse);
        {
            let admission = pin!(log.admit(subject("1")));
            assert!(poll(admission).is_pending());
            is_written.then(|| writer.turn());
        }
        writer.turn();
        assert_eq!(summary(&writer.destination.out.bytes), expected);
    }
}

#[tokio::test]
async fn a_destination_that_hangs_refuses_requests_and_holds_up_no_caller() {
    let (pipe, reader) = mpsc::sync_channel(0);
    let (log, writer) = manual(pipe, OnError::Refuse);
    thread::spawn(move || writer.run());
    assert!(log.admit(subject("1")).await.is_err() && log.is_refusing());
    assert!(matches!(poll(pin!(log.admit(subject("2")))), Poll::Ready(Err(Unwritable))));
    assert!(!log.queue.close().is_closed);

    let written = summary(&reader.iter().flatten().collect::<Vec<_>>());
    assert_eq!(written, ["admit 1", "end 1", "gap 2 0 0"]);
}

#[test]
fn the_first_releases_records_are_written_byte_for_byte() {
    let released = include_str!("../../../../tests/released/a8805ac/audit.jsonl");
    for (text, record) in released.split_inclusive('\n').zip(records(released.as_bytes())) {
        let word = |name: &str| &*record[name].as_str().unwrap().to_owned().leak();
        let count = |name: &str| record[name].as_u64().unwrap();
        let [id, tenant, key_id, fingerprint] =
            ["id", "tenant", "key_id", "fingerprint"].map(|name| word(name).into());
        let prompt_tokens = count("prompt_tokens");
        let subject =
            &Subject { id, tenant, key_id, fingerprint, prompt_tokens, ..Subject::default() };
        let event = match word("event") {
            "admit" => Event::Admit(subject),
            _ => Event::End {
                subject,
                admitted: word("admitted"),
                ending: &Ending {
                    cached_tokens: count("cached_tokens"),
                    completion_tokens: count("completion_tokens"),
                    outcome: word("outcome"),
                    ..Ending::default()
                },
            },
        };
        assert_eq!(String::from_utf8(line(word("time"), &event)).unwrap(), text);
    }
}

#[tokio::test]
async fn records_follow_those_of_an_earlier_release_a_torn_line_and_a_rotation() {
    let dir = tempfile::tempdir().unwrap();
    let (path, rotated) = (dir.path().join("audit"), dir.path().join("audit.1"));
    let released = include_bytes!("../../../../tests/released/a8805ac/audit.jsonl");
    fs::write(&path, released.trim_ascii_end()).unwrap();
    let (log, mut writer) = manual(AuditLog::open(&path).unwrap(), OnError::Refuse);
    let entry = admit(&log, &mut writer, "1").await.unwrap();
    fs::rename(&path, &rotated).unwrap();
    entry.end(&ending());
    writer.turn();

    let (old, new) = (fs::read(rotated).unwrap(), fs::read(path).unwrap());
    let admitted = &records(&new)[0]["admitted"];
    let expected = json!({"v": 1, "time": admitted, "event": "admit", "id": "1", "tenant": "a\"\nb",
        "key_id": "k", "fingerprint": "f", "prompt_tokens": 17, "worker": "w", "run": "r", "seq": 1});
    assert_eq!(records(old.strip_prefix(released).unwrap()), [expected]);
    assert_eq!(summary(&new), ["end 1"]);
}

#[tokio::test]
async fn records_in_a_file_that_is_deleted_cut_or_restored_are_counted_in_a_gap() {
    let harms: [fn(&Path) -> io::Result<()>; 5] = [
        |path| fs::remove_file(path),
        |path| fs::write(path, ""),
        |path| fs::write(path, &fs::read(path)?[..17]),
        |path| fs::write(path, "{}\n".repeat(783)),
        |path| {
            fs::write(path.with_extension("old"), "{}\n")?;
            fs::rename(path.with_extension("old"), path)
        },
    ];
    for harm in harms {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("audit");
        let (log, mut writer) = manual(AuditLog::open(&path).unwrap(), OnError::Refuse);
        drop(admit(&log, &mut writer, "1").await);
        writer.turn();
        harm(&path).unwrap();
        let _entry = admit(&log, &mut writer, "2").await.unwrap();
        let text = fs::read_to_string(&path).unwrap();
        let last = text.rsplitn(4, '\n').take(3).collect::<Vec<_>>();
        let last = format!("{}\n{}", last[2], last[1]);
        assert_eq!(summary(last.as_bytes()), ["admit 2", "gap 0 0 2"]);
    }
}

#[test]
fn a_file_takes_back_part_of_a_line() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("audit");
    let mut file = Arc::new(open_file(&path).unwrap());
    file.write_all(b"{}\n{\"v").unwrap();
    file.retract(3).unwrap();
    file.write_all(b"[]\n").unwrap();
    assert_eq!(fs::read(path).unwrap(), b"{}\n[]\n");
}

#[tokio::test]
async fn a_log_whose_folder_is_gone_or_whose_path_is_a_device_refuses_until_it_is_back() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("audit");
    let (log, mut writer) = manual(AuditLog::open(&path).unwrap(), OnError::Refuse);
    fs::remove_dir_all(dir.path()).unwrap();
    assert!(admit(&log, &mut writer, "1").await.is_none());
    fs::create_dir(dir.path()).unwrap();
    std::os::unix::fs::symlink("/dev/null", &path).unwrap();
    writer.turn();
    assert!(log.is_refusing() && !log.needs_restart());
    fs::remove_file(&path).unwrap();
    writer.turn();
    let _entry = admit(&log, &mut writer, "2").await.unwrap();
    assert_eq!(summary(&fs::read(path).unwrap()), ["gap 1 0 0", "admit 2"]);
}
