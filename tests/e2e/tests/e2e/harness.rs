//! Starts a fixture's server, and talks to it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use serde_json::{Value, json};

/// How long anything may take before a test gives up on it. It is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// A path under `tests/`.
pub fn tests_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A deployment of `tests/fixtures/specs`, and how to run it.
#[derive(Clone)]
pub struct Fixture {
    pub binary: PathBuf,
    /// The folder of `tests/reference` that has its checkpoint and its expected answers.
    pub family: &'static str,
    environment: Vec<(String, PathBuf)>,
}

impl Fixture {
    /// `deployment` is its checkpoint's name, perhaps followed by a variant's: `llama_f32`.
    pub fn new(binary: impl Into<PathBuf>, deployment: &str) -> Fixture {
        let families = crate::parity::FAMILIES.iter().chain(&crate::formats::CHECKPOINTS).copied();
        let family = families.filter(|it| deployment.starts_with(it)).max_by_key(|it| it.len());
        let fixture = Fixture {
            binary: binary.into(),
            family: family.unwrap_or("smollm2-135m"),
            environment: Vec::new(),
        };
        match family {
            Some(family) => fixture.env("PLIMSOLL_WEIGHTS", tests_path("reference").join(family)),
            // SmolLM2 comes from the hub's cache.
            None => fixture,
        }
        .env("FIXTURE", deployment)
    }

    pub fn cpu(deployment: &str) -> Fixture {
        Fixture::new(env!("CARGO_BIN_EXE_fixture-cpu"), deployment)
    }

    /// On the simulator, which Cargo builds beside this test binary.
    #[cfg(feature = "gpu")]
    pub fn gpu(deployment: &str) -> Fixture {
        let this = std::env::current_exe().unwrap();
        Fixture::new(env!("CARGO_BIN_EXE_fixture-gpu"), deployment)
            .env("LD_LIBRARY_PATH", this.parent().unwrap())
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Fixture {
        self.environment.push((name.to_owned(), value.as_ref().into()));
        self
    }

    /// The binary, before its subcommand. It has one thread unless told otherwise, because tests
    /// run side by side.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("PLIMSOLL_THREADS", "1").envs(self.environment.iter().cloned());
        command
    }

    /// Serves on a free port.
    pub fn serve(&self, arguments: &[&str]) -> Server {
        self.try_serve(arguments).unwrap_or_else(|log| panic!("the server did not start:\n{log}"))
    }

    /// The server, or what it printed before it exited.
    pub fn try_serve(&self, arguments: &[&str]) -> Result<Server, String> {
        Server::start(self.serving(arguments))
    }

    /// The command that serves on a free port.
    pub fn serving(&self, arguments: &[&str]) -> Command {
        let mut command = self.command();
        command.args(["serve", "--listen", "127.0.0.1:0"]).args(arguments).stdin(Stdio::null());
        command
    }
}

/// A running server, which is killed when this is dropped.
pub struct Server {
    pub child: Child,
    pub client: Client,
    log: Arc<Mutex<String>>,
}

impl Server {
    /// The server, or what it printed before it exited.
    pub fn start(mut command: Command) -> Result<Server, String> {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut server = Server::unwatched(child);
        let (log, (found, address)) = (Arc::clone(&server.log), mpsc::channel());
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                *log.lock().unwrap() += &format!("{line}\n");
                if let Some((_, rest)) = line.split_once("listening on http") {
                    let _ = found.send(format!("http{}", rest.split([' ', '"']).next().unwrap()));
                }
            }
        });
        server.client.url = address.recv_timeout(PATIENCE).map_err(|_| server.log())?;
        Ok(server)
    }

    /// A process whose log, and so whose address, is the caller's to read.
    pub fn unwatched(child: Child) -> Server {
        Server { child, log: Arc::default(), client: Client::new("") }
    }

    /// A server whose log is read up to its address, and the rest of that log.
    pub fn unheard(mut command: Command) -> (Server, impl Iterator<Item = String>) {
        let mut server = Server::unwatched(command.stderr(Stdio::piped()).spawn().unwrap());
        let mut log =
            BufReader::new(server.child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let line = log.find(|line| line.contains("listening on")).unwrap();
        let url = line.split("listening on ").nth(1).unwrap().split('"').next().unwrap();
        server.client = Client::new(url);
        (server, log)
    }

    /// What it has written to standard error so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Runs a script of `tests/acceptance` against it.
    pub fn accepts(&self, script: &str, arguments: &[&str]) {
        let mut python = Command::new("python3");
        python.arg(tests_path("acceptance").join(script)).arg(&self.client.url).args(arguments);
        let output = python.output().expect("python3 is needed");
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{script} {arguments:?}:\n{printed}");
        print!("{printed}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The server's log ends:\n{}",
                lines[lines.len().saturating_sub(12)..].join("\n")
            );
        }
    }
}

/// One tenant's view of a server.
#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub key: Option<String>,
    agent: ureq::Agent,
}

impl Client {
    pub fn new(url: &str) -> Client {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(PATIENCE));
        Client { url: url.to_owned(), key: None, agent: config.build().into() }
    }

    pub fn with_key(&self, key: &str) -> Client {
        Client { key: Some(key.to_owned()), ..self.clone() }
    }

    /// The response, before its body is read.
    pub fn open(&self, method: &str, path: &str, body: &[u8]) -> ureq::http::Response<ureq::Body> {
        let mut request =
            ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        match method {
            "GET" => self.agent.run(request.body(()).unwrap()),
            _ => self
                .agent
                .run(request.header("content-type", "application/json").body(body).unwrap()),
        }
        .unwrap()
    }

    /// The status and the body.
    pub fn get(&self, path: &str) -> (u16, String) {
        let mut response = self.open("GET", path, b"");
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    /// The status and the body, which must be JSON.
    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let mut response = self.open("POST", path, body.to_string().as_bytes());
        let text = response.body_mut().read_to_string().unwrap();
        (response.status().as_u16(), serde_json::from_str(&text).expect(&text))
    }

    /// [`Client::post`], with no key, to a server that may die before it answers.
    pub fn try_post(&self, path: &str, body: &Value) -> Option<(u16, Value)> {
        let request =
            self.agent.post(format!("{}{path}", self.url)).content_type("application/json");
        let mut response = request.send(body.to_string()).ok()?;
        let text = response.body_mut().read_to_string().ok()?;
        Some((response.status().as_u16(), serde_json::from_str(&text).expect(&text)))
    }

    /// The first choice of a completion that must succeed.
    pub fn complete(&self, body: &Value) -> Value {
        let (status, mut reply) = self.post("/v1/completions", body);
        assert_eq!(status, 200, "{reply}");
        reply["choices"][0].take()
    }

    /// A greedy reply's token ids and log-probabilities, to be compared exactly.
    pub fn answer(&self, prompt: &[u32], tokens: u32) -> Value {
        self.complete(&json!({
            "prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 3,
            "ignore_eos": true, "return_token_ids": true,
        }))
    }
}

/// Seeded token ids that every checkpoint has.
pub fn noise(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(20..110)).collect()
}
