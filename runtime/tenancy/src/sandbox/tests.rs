//! The sandbox cannot be left, so each test runs again as a child process, which enters it.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::{env, fs, thread};

use super::*;

const SETTING: &str = "PLIMSOLL_SANDBOX_TEST";

/// In the child, gives a folder and the ports of the parent's two listeners.
fn as_child(test: &str) -> Option<(PathBuf, [u16; 2])> {
    if let Ok(setting) = env::var(SETTING) {
        return serde_json::from_str(&setting).unwrap();
    }
    let dir = tempfile::tempdir().unwrap();
    for folder in ["keys", "log", "other"] {
        fs::create_dir(dir.path().join(folder)).unwrap();
        fs::write(dir.path().join(folder).join("file"), "").unwrap();
    }
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", &format!("sandbox::tests::{test}"), "--nocapture"])
        .env(SETTING, serde_json::json!([dir.path(), ports]).to_string())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    if said.contains("SKIPPED") {
        assert!(env::var_os("CI").is_none_or(|ci| ci.is_empty()), "CI may not skip this: {said}");
        _ = io::Write::write_all(&mut io::stderr(), said.as_bytes());
    }
    None
}

/// Which of connecting to each port, UDP, running a program and writing a file are possible.
fn abilities(dir: &Path, ports: [u16; 2]) -> [bool; 5] {
    fn allowed<T>(attempt: io::Result<T>) -> bool {
        let refusal = attempt.err().map(|error| error.kind());
        assert!(matches!(refusal, None | Some(ErrorKind::PermissionDenied)), "{refusal:?}");
        refusal.is_none()
    }
    [
        allowed(TcpStream::connect(("127.0.0.1", ports[0]))),
        allowed(TcpStream::connect(("127.0.0.1", ports[1]))),
        allowed(UdpSocket::bind("127.0.0.1:0")),
        allowed(Command::new("/bin/sh").args(["-c", ":"]).status()),
        allowed(fs::write(dir.join("other/file"), "")),
    ]
}

/// Enters the sandbox, and compares what this thread and an older one can do with `expected`.
fn check(sandbox: &Sandbox, dir: &Path, ports: [u16; 2], expected: [bool; 5]) -> bool {
    assert_eq!(abilities(dir, ports), [true; 5]);
    let (entered, wait) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let older = scope.spawn(move || wait.recv().ok().map(|()| abilities(dir, ports)));
        let enforced = sandbox.enter(Prepared::default());
        entered.send(()).unwrap();
        let older = older.join().unwrap().unwrap();
        assert!(enforced.no_programs && enforced.no_core_dumps, "{enforced:?}");
        let claimed =
            [enforced.no_connections, enforced.no_connections, true, true, enforced.no_writes];
        for found in [abilities(dir, ports), older] {
            assert!((0..5).all(|at| !claimed[at] || found[at] == expected[at]), "{found:?}");
        }
        if !enforced.gaps().is_empty() {
            println!(
                "SKIPPED in part: this kernel cannot forbid {:?} to running threads",
                enforced.gaps()
            );
        }
        enforced.no_writes
    })
}

#[test]
fn no_thread_can_connect_run_or_write() {
    let Some((dir, ports)) = as_child("no_thread_can_connect_run_or_write") else { return };
    let (read, append) = (vec![dir.join("keys/file")], vec![dir.join("log/file")]);
    if check(&Sandbox { read, append, ..Sandbox::default() }, &dir, ports, [false; 5]) {
        assert!(
            fs::read(dir.join("keys/file")).is_ok() && fs::write(dir.join("log/new"), "").is_ok()
        );
        assert!(
            fs::write(dir.join("keys/file"), "").is_err()
                && fs::read(dir.join("other/file")).is_err()
        );
        assert!(fs::remove_file(dir.join("log/file")).is_err());
    }
}

#[test]
fn only_the_granted_port_can_be_reached() {
    let Some((dir, ports)) = as_child("only_the_granted_port_can_be_reached") else { return };
    let sandbox = Sandbox { connect: vec![ports[0]], cuda: true, ..Sandbox::default() };
    check(&sandbox, &dir, ports, [true, false, false, false, false]);
}

#[test]
fn a_gpu_workers_default_is_no_failure_but_the_lack_of_seccomp_is() {
    let bare = Enforced { no_core_dumps: true, ..Enforced::default() };
    let late = Enforced { no_programs: true, ..bare };
    let whole = Enforced { no_writes: true, no_connections: true, ..late };
    assert_eq!([bare, late, whole].map(|it| it.is_failing(true)), [true, false, false]);
    assert_eq!([bare, late, whole].map(|it| it.is_failing(false)), [true, true, false]);
}
