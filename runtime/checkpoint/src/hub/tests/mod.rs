//! A mock hub, on loopback.

mod cache;
mod environment;
mod transport;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest::{SHA256, digest};
use tempfile::TempDir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What a mock hub holds, how it misbehaves, and the requests that it has had.
#[derive(Default)]
struct Remote {
    files: BTreeMap<String, Vec<u8>>,
    token: Option<&'static str>,
    /// The weights stop arriving at this offset.
    breaks_at: Option<usize>,
    corrupts: bool,
    ignores_ranges: bool,
    /// The status and headers of its next replies, which have no body.
    script: VecDeque<String>,
    requests: Vec<String>,
    /// Each request's token, or nothing.
    tokens: Vec<String>,
}

impl Remote {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(|line| line.ok());
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        let words: Vec<_> = head[0].split(' ').collect();
        let name = words[1].splitn(6, '/').last().unwrap();
        let range = header("range: bytes=").filter(|_| !self.ignores_ranges);
        let from = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push(format!("{} {name} {from}", words[0]));
        self.tokens.push(header("authorization: Bearer ").unwrap_or_default().into());
        if let Some(head) = self.script.pop_front() {
            let end = "connection: close\r\ncontent-length: 0";
            return write!(stream, "HTTP/1.1 {head}\r\n{end}\r\n\r\n").unwrap();
        }

        let mut body = self.files.get(name).cloned().unwrap_or_default();
        let etag = hex::encode(digest(&SHA256, &body));
        let status = match self.files.contains_key(name) {
            _ if self.token.is_some() && self.token != header("authorization: Bearer ") => 401,
            false => 404,
            true if from > 0 => 206,
            true => 200,
        };
        let length = body.len() - from;
        if name == SINGLE && status < 300 {
            body[500] ^= u8::from(self.corrupts);
            body.truncate(self.breaks_at.unwrap_or(usize::MAX));
        }
        let facts =
            format!("etag: \"{etag}\"\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {length}");
        let code = if status == 404 { "x-error-code: EntryNotFound\r\n" } else { "" };
        write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n{code}{facts}\r\n\r\n")
            .unwrap();
        if words[0] == "GET" {
            stream.write_all(&body[from..]).unwrap();
        }
    }
}

struct Mock {
    remote: Arc<Mutex<Remote>>,
    endpoint: String,
    home: TempDir,
}

impl Mock {
    fn new(weights: &[(&str, Vec<u8>)]) -> Self {
        let small = [(CONFIG, b"{}".to_vec()), (TOKENIZER, b"[]".to_vec())];
        let files =
            small.iter().chain(weights).map(|(name, body)| (name.to_string(), body.clone()));
        let remote = Arc::new(Mutex::new(Remote { files: files.collect(), ..Remote::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = remote.clone();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| served.lock().unwrap().answer(stream));
        });
        Self { remote, endpoint, home: TempDir::new().unwrap() }
    }

    fn single() -> Self {
        Self::new(&[(SINGLE, weights())])
    }

    fn hub(&self, more: &[(&str, &str)]) -> Hub {
        let base =
            [("HF_HOME", self.home.path().to_str().unwrap()), ("HF_ENDPOINT", &self.endpoint)];
        let sleep = |pause: Duration| PAUSES.with_borrow_mut(|all| all.push(pause.as_secs()));
        Hub { environment: environment(&[&base, more].concat()), sleep }
    }

    fn script(&self, heads: &[&str]) {
        self.remote.lock().unwrap().script.extend(heads.iter().map(|head| head.to_string()));
    }

    fn tokens(&self) -> Vec<String> {
        std::mem::take(&mut self.remote.lock().unwrap().tokens)
    }

    fn snapshot(&self) -> Result<PathBuf> {
        self.hub(&[]).snapshot("org/model", COMMIT)
    }

    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.remote.lock().unwrap().requests)
    }
}

thread_local! {
    static PAUSES: RefCell<Vec<u64>> = RefCell::default();
}

/// The seconds that this thread would have slept.
fn pauses() -> Vec<u64> {
    PAUSES.take()
}

fn environment(variables: &[(&str, &str)]) -> Environment {
    Environment::new(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())))
}

fn weights() -> Vec<u8> {
    (0..783).map(|index| index as u8).collect()
}
