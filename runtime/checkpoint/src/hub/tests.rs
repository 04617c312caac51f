use std::collections::BTreeMap;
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
    requests: Vec<String>,
}

impl Remote {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(|line| line.ok());
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        let words: Vec<_> = head[0].split(' ').collect();
        let name = words[1].rsplit('/').next().unwrap();
        let range = header("range: bytes=").filter(|_| !self.ignores_ranges);
        let from = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push(format!("{} {name} {from}", words[0]));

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
        write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n{facts}\r\n\r\n").unwrap();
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
        let variables: BTreeMap<_, _> = base.iter().chain(more).copied().collect();
        Hub::from_variables(|name| variables.get(name).map(|value| value.to_string()))
    }

    fn snapshot(&self) -> Result<PathBuf> {
        self.hub(&[]).snapshot("org/model", COMMIT)
    }

    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.remote.lock().unwrap().requests)
    }
}

fn weights() -> Vec<u8> {
    (0..783).map(|index| index as u8).collect()
}

#[test]
fn a_download_has_the_standard_layout_and_is_never_repeated() {
    let mock = Mock::single();
    let dir = mock.snapshot().unwrap();
    assert_eq!(dir, mock.home.path().join("hub/models--org--model/snapshots").join(COMMIT));
    let etag = hex::encode(digest(&SHA256, &weights()));
    assert_eq!(fs::read_link(dir.join(SINGLE)).unwrap(), Path::new("../../blobs").join(etag));
    assert_eq!(fs::read(dir.join(SINGLE)).unwrap(), weights());
    mock.requests();
    assert_eq!(mock.snapshot().unwrap(), dir);
    assert_eq!(mock.requests(), [""; 0]);
}

#[test]
fn an_interrupted_download_is_invisible_and_resumes() {
    for (ignores_ranges, resumed_at) in [(false, 300), (true, 0)] {
        let mock = Mock::single();
        mock.remote.lock().unwrap().breaks_at = Some(300);
        assert!(mock.snapshot().unwrap_err().to_string().contains("model.safetensors broke"));
        assert!(mock.hub(&[("HF_HUB_OFFLINE", "1")]).snapshot("org/model", COMMIT).is_err());

        mock.remote.lock().unwrap().breaks_at = None;
        mock.remote.lock().unwrap().ignores_ranges = ignores_ranges;
        assert_eq!(fs::read(mock.snapshot().unwrap().join(SINGLE)).unwrap(), weights());
        assert_eq!(mock.requests().pop().unwrap(), format!("GET {SINGLE} {resumed_at}"));
    }
}

#[test]
fn a_corrupt_download_is_discarded() {
    let mock = Mock::single();
    mock.remote.lock().unwrap().corrupts = true;
    assert!(mock.snapshot().unwrap_err().to_string().contains("checksum"));
    mock.remote.lock().unwrap().corrupts = false;
    assert_eq!(fs::read(mock.snapshot().unwrap().join(SINGLE)).unwrap(), weights());
}

#[test]
fn simultaneous_downloads_fetch_each_file_once() {
    let mock = Mock::single();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(fs::read(mock.snapshot().unwrap().join(SINGLE)).unwrap(), weights());
            });
        }
    });
    assert_eq!(mock.requests().iter().filter(|request| request.starts_with("GET")).count(), 3);
}

#[test]
fn offline_makes_no_request_and_uses_what_other_tools_cached() {
    let mock = Mock::single();
    let offline = mock.hub(&[("HF_HUB_OFFLINE", "TRUE")]);
    let error = offline.snapshot("org/model", COMMIT).unwrap_err();
    assert!(error.to_string().contains("HF_HUB_OFFLINE"));
    assert_eq!(mock.requests(), [""; 0]);

    let dir = mock.hub(&[]).snapshot("org/model", "main").unwrap();
    fs::remove_dir_all(dir.join("../../.no_exist")).unwrap();
    mock.requests();
    assert_eq!(offline.snapshot("org/model", "main").unwrap(), dir);
    assert_eq!(mock.requests(), [""; 0]);
}

#[test]
fn a_gated_model_asks_for_the_token_and_resolves_with_it() {
    let mock = Mock::single();
    mock.remote.lock().unwrap().token = Some("made-up");
    assert!(mock.hub(&[]).resolve("org/model", None).unwrap_err().to_string().contains("HF_TOKEN"));
    let resolved = mock.hub(&[("HF_TOKEN", "made-up")]).resolve("org/model", None).unwrap();
    assert_eq!(resolved, Resolved { commit: COMMIT.into(), config: "{}".into() });
}

#[test]
fn pickles_and_names_that_leave_the_cache_are_refused() {
    let mock = Mock::new(&[("pytorch_model.bin", weights())]);
    assert!(mock.snapshot().unwrap_err().to_string().contains("pickles are never loaded"));
    for (id, revision) in [("../model", COMMIT), ("a/b/c", COMMIT), ("org/model", "../main")] {
        assert!(mock.hub(&[]).snapshot(id, revision).unwrap_err().to_string().contains("is not a"));
    }
    let mock = Mock::new(&[(INDEX, br#"{"weight_map": {"a": "../a.safetensors"}}"#.to_vec())]);
    assert!(mock.snapshot().unwrap_err().to_string().contains("not a shard in its folder"));
}

#[test]
fn fetch_copies_every_shard_and_overwrites_nothing() {
    let index = br#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#.to_vec();
    let mock =
        Mock::new(&[(INDEX, index), ("1.safetensors", weights()), ("2.safetensors", vec![2])]);
    let dir = mock.home.path().join("copy");
    for _ in 0..2 {
        mock.hub(&[]).fetch("org/model", COMMIT, &dir).unwrap();
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 5);
    }
    assert!(!dir.join("2.safetensors").is_symlink());
    fs::write(dir.join(CONFIG), "mine").unwrap();
    let error = mock.hub(&[]).fetch("org/model", COMMIT, &dir).unwrap_err();
    assert!(error.to_string().contains("config.json exists and differs"));
    assert_eq!(fs::read_to_string(dir.join(CONFIG)).unwrap(), "mine");
}
