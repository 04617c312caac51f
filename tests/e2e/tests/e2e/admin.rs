//! Who may read the admin address, and what it says. A browser reads its page in `tests/clients`.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::harness::{Client, Fixture, Server, noise};
use crate::operator::*;

fn admin(server: &Server) -> Client {
    let log = server.log();
    Client::new(log.split("page is at ").nth(1).unwrap().split('"').next().unwrap())
}

/// The first series of `plimsoll_tenant_NAME` for a tenant, or zero.
pub fn tenant_metric(server: &Server, name: &str, tenant: &str) -> f64 {
    let (name, label) = (format!("plimsoll_tenant_{name}{{"), format!("tenant=\"{tenant}\""));
    let (_, text) = admin(server).get("/metrics");
    let line = text.lines().find(|line| line.starts_with(&name) && line.contains(&label));
    line.map_or(0.0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}

fn connect(server: &Server) -> TcpStream {
    TcpStream::connect(admin(server).url.trim_start_matches("http://")).unwrap()
}

fn status_with(server: &Server, header: &str) -> String {
    let mut stream = connect(server);
    write!(stream, "GET /status.json HTTP/1.1\r\n{header}\r\n\r\n").unwrap();
    rest(stream)[9..12].to_owned()
}

#[test]
fn only_the_admin_address_names_tenants_and_it_holds_no_text_of_theirs() {
    let dir = Folder::new();
    let keys = dir.replace("keys/keys", "zoë MARK1\nbo MARK2\n");
    let server = Fixture::cpu("llama").serve(&["--keys", &keys, "--admin-listen", "127.0.0.1:0"]);
    let client = server.client.with_key("MARK1");
    (0..2).for_each(|_| _ = client.answer(&noise(1, 40), 3));
    assert_eq!(
        client.post("/v1/completions", &json!({"prompt": "MARK", "max_tokens": 9_999})).0,
        400
    );
    let figure = |name| tenant_metric(&server, name, "zoë");
    let names = ["prompt_tokens_total", "cached_tokens_total", "completion_tokens_total"];
    assert_eq!(names.map(figure), [80.0, 32.0, 6.0]);
    eventually("its pages were counted", || figure("kv_pages_cached") == 2.0);

    assert!(!server.client.get("/metrics").1.contains("zoë"));
    assert_eq!(client.get("/status.json").0, 404);
    // Silent connections give way.
    let _silent: Vec<_> = (0..40).map(|_| connect(&server)).collect();
    for path in ["/", "/status.json", "/metrics"] {
        let (status, text) = admin(&server).get(path);
        assert!(status == 200 && !text.contains("MARK"), "{text}");
        assert_eq!(admin(&server).with_key("MARK1").get(path).0, 401);
    }
    assert_eq!(admin(&server).get("/v1/models").0, 404);
    let hosts = ["localhost:1", "[::1]:1", "localhost.example"];
    assert_eq!(hosts.map(|it| status_with(&server, &format!("host: {it}"))), ["200", "200", "401"]);
}

#[test]
fn admin_keys_are_needed_beyond_loopback_rotate_and_are_never_a_tenants() {
    let refusal = Fixture::cpu("llama").try_serve(&["--admin-listen", "0.0.0.0:0"]).err().unwrap();
    assert!(refusal.contains("give --admin-keys"), "{refusal}");

    let dir = Folder::new();
    let keys = dir.replace("keys/keys", "ann own\nann both\n");
    let admins = dir.replace("admin/keys", "ops one\nops both\nops old expires=2001-01-31\n");
    let flags = ["--keys", &keys, "--admin-listen", "127.0.0.1:0", "--admin-keys", &admins];
    let server = Fixture::cpu("llama").serve(&flags);
    let reads = |key| admin(&server).with_key(key).get("/metrics").0;
    assert_eq!(["one", "own", "both", "old", "wrong"].map(reads), [200, 401, 401, 401, 401]);
    assert_eq!(["/", "/none"].map(|path| admin(&server).get(path).0), [401; 2]);
    // `x:one` and `x:own`.
    let basic = |pair| status_with(&server, &format!("authorization: Basic {pair}"));
    assert_eq!(["eDpvbmU=", "eDpvd24="].map(basic), ["200", "401"]);
    assert_eq!(status(&server, "one"), 401);
    dir.replace("admin/keys", "ops two\n");
    eventually("the key was replaced", || (reads("one"), reads("two")) == (401, 200));
}
