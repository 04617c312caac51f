//! What an operator does to a running server, and what they can see of it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Client, PATIENCE, Server};

/// A folder for a test's files.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Folder {
        Folder(TempDir::new().unwrap())
    }

    /// A file's path. Its folder is made.
    pub fn path(&self, name: &str) -> String {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// Puts a new file in place by a rename, and gives its path.
    pub fn replace(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let (draft, path) = (self.path("draft"), self.path(name));
        fs::write(&draft, content).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    /// Points a link somewhere else, in one step, and gives its path.
    pub fn relink(&self, name: &str, target: impl AsRef<Path>) -> String {
        let (draft, path) = (self.path("draft"), self.path(name));
        std::os::unix::fs::symlink(target, &draft).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE / 4, "it never happened that {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// The sum of the series whose lines start with `name` and hold `label`.
#[track_caller]
pub fn metric(server: &Server, name: &str, label: &str) -> f64 {
    // On a new connection, which no idle limit can have closed.
    let (_, text) = Client::new(&server.client.url).get("/metrics");
    let series =
        text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(label));
    let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("there is no {name} {label}"))
}

/// The status that the smallest completion gets with this key.
pub fn status(server: &Server, key: &str) -> u16 {
    // Greedy, since a draw can be the token that stops a reply, which changes its outcome.
    let body = json!({"prompt": "a", "max_tokens": 1, "temperature": 0});
    server.client.with_key(key).post("/v1/completions", &body).0
}

/// Gives the process this hard limit.
pub fn limit(command: &mut Command, resource: u32, most: u64) {
    let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
    #[allow(unsafe_code)]
    // SAFETY: the child makes one system call, with a pointer to its own copy of `limit`.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(resource as _, &limit) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
}

pub fn signal(server: &Server, signal: i32) {
    signal_process(&server.child, signal);
}

pub fn signal_process(child: &Child, signal: i32) {
    #[allow(unsafe_code)]
    // SAFETY: it takes two integers, and the process is our child, not yet waited for.
    let outcome = unsafe { libc::kill(child.id() as i32, signal) };
    assert_eq!(outcome, 0);
}

/// Waits for a server that was told to stop, and for the end of its log.
pub fn exits_cleanly(server: &mut Server) {
    eventually("the server exited", || server.child.try_wait().unwrap().is_some());
    assert!(server.child.wait().unwrap().success());
    eventually("the log ended", || server.log().contains("stopped"));
}

/// A connection on which these bytes have been sent.
pub fn raw(server: &Server, bytes: impl AsRef<[u8]>) -> TcpStream {
    let mut stream = TcpStream::connect(server.client.url.split("//").nth(1).unwrap()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes.as_ref()).unwrap();
    stream
}

/// Everything up to the connection's end, be that a close or a reset.
pub fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A completion request, for [`raw`].
pub fn request(key: &str, body: impl ToString) -> String {
    let body = body.to_string();
    let headers = format!("authorization: Bearer {key}\r\ncontent-length: {}", body.len());
    format!(
        "POST /v1/completions HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{headers}\r\n\r\n{body}"
    )
}

/// A request with any headers, after which the connection stays open.
pub fn post(path: &str, key: &str, headers: &str, body: impl ToString) -> String {
    let body = body.to_string();
    let headers = format!("authorization: Bearer {key}\r\n{headers}content-length: {}", body.len());
    format!("POST {path} HTTP/1.1\r\nhost: test\r\n{headers}\r\n\r\n{body}")
}

/// Reads the next response's line and headers, and none of its body.
pub fn head(stream: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        head.push(byte[0].into());
    }
    head
}

/// Reads the body that follows `head`.
pub fn body_after(head: &str, stream: &mut TcpStream) -> Value {
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).expect(head);
    let mut body = vec![0; length.parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    serde_json::from_slice(&body).unwrap()
}

/// The `admit` and `end` records of an audit log.
pub fn request_records(path: &str) -> Vec<Value> {
    let mut records = json_lines(&fs::read_to_string(path).unwrap());
    records.retain(|record| record["id"].is_string());
    records
}
