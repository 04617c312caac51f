use serde_json::{Value, json};

use super::*;

const SUBJECT: Subject =
    Subject { id: "1", tenant: "a\"\nb", key_id: "k", fingerprint: "f", prompt_tokens: 17 };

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

fn records(bytes: &[u8]) -> Vec<Value> {
    str::from_utf8(bytes).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_disk_that_fills_at_any_byte_keeps_whole_records_and_loses_no_ending() {
    let record = |number: u8| format!("{{\"n\":{number}}}\n").into_bytes();
    for room in 8..16 {
        let mut journal = Journal::new(Disk { bytes: Vec::new(), room });
        journal.append(record(1), OnError::Refuse).unwrap();
        journal.append(record(2), OnError::Refuse).unwrap_err();
        journal.append(record(3), OnError::Continue).unwrap();
        assert_eq!((journal.failing, &journal.out.bytes), (true, &record(1)));

        journal.out.room = usize::MAX;
        journal.append(record(4), OnError::Refuse).unwrap();
        let all = records(&journal.out.bytes);
        assert_eq!(
            json!([all[0]["n"], all[1]["n"], all[2]["refused"], all[3]["n"]]),
            json!([1, 3, 1, 4])
        );
    }
}

#[test]
fn the_backlog_is_bounded_and_its_losses_are_recorded() {
    let mut journal = Journal::new(Disk { bytes: Vec::new(), room: 0 });
    for _ in 0..MAX_BACKLOG + 17 {
        journal.append(b"{}\n".to_vec(), OnError::Continue).unwrap();
    }
    journal.out.room = usize::MAX;
    journal.catch_up();
    assert_eq!(records(&journal.out.bytes)[MAX_BACKLOG]["lost"], 17);
}

#[test]
fn records_have_the_documented_fields_and_follow_a_torn_line_and_a_rotation() {
    let dir = tempfile::tempdir().unwrap();
    let (path, rotated) = (dir.path().join("audit"), dir.path().join("audit.1"));
    fs::write(&path, "{}").unwrap();
    let log = AuditLog::open(&path, OnError::Refuse).unwrap();
    let admitted = &log.admit(&SUBJECT).unwrap();
    fs::rename(&path, &rotated).unwrap();
    log.maintain();
    log.end(
        &SUBJECT,
        &Ending { admitted, cached_tokens: 16, completion_tokens: 1, outcome: "stop" },
    );

    let expected = json!({"v": 1, "time": admitted, "event": "admit", "id": "1", "tenant": "a\"\nb",
        "key_id": "k", "fingerprint": "f", "prompt_tokens": 17});
    assert_eq!(records(&fs::read(rotated).unwrap()), [json!({}), expected]);
    let end = &records(&fs::read(path).unwrap())[0];
    assert_eq!(json!([end["event"], end["admitted"], end["id"]]), json!(["end", admitted, "1"]));
}

#[test]
fn a_file_takes_back_part_of_a_line() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("audit");
    let mut file = open_file(&path).unwrap();
    file.write_all(b"{}\n{\"v").unwrap();
    file.retract(3).unwrap();
    file.write_all(b"[]\n").unwrap();
    assert_eq!(fs::read(path).unwrap(), b"{}\n[]\n");
}

#[test]
fn a_log_whose_folder_is_gone_refuses_until_it_is_back() {
    let dir = tempfile::tempdir().unwrap();
    let log = AuditLog::open(&dir.path().join("audit"), OnError::Refuse).unwrap();
    fs::remove_dir_all(dir.path()).unwrap();
    log.maintain();
    assert!(log.is_refusing() && log.admit(&SUBJECT).is_err());
    fs::create_dir(dir.path()).unwrap();
    log.maintain();
    assert!(!log.is_refusing() && log.admit(&SUBJECT).is_ok());
}
