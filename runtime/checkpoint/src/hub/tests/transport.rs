//! Redirects, further tries and proxies.

use std::io::Read;

use super::*;

fn resolve(mock: &Mock, variables: &[(&str, &str)]) -> std::result::Result<String, String> {
    let resolved = mock.hub(variables).resolve("org/model", Some(COMMIT));
    resolved.map(|it| it.config).map_err(|error| error.to_string())
}

#[test]
fn a_token_follows_redirects_only_within_the_hubs_origin() {
    let path = format!("/org/model/resolve/{COMMIT}/{CONFIG}");
    let (hub, other) = (Mock::single(), Mock::single());
    let moved = [
        format!("307 X\r\nlocation: {}{path}", hub.endpoint),
        format!("302 X\r\nlocation: ../{COMMIT}/{CONFIG}"),
        format!("308 X\r\nlocation: {}{path}", other.endpoint.trim_start_matches("http:")),
    ];
    // For the description, and again for the bytes.
    (0..2).for_each(|_| hub.script(&moved.each_ref().map(String::as_str)));
    assert_eq!(resolve(&hub, &[("HF_TOKEN", "made-up")]).unwrap(), "{}");
    assert_eq!(hub.tokens(), ["made-up"; 6]);
    assert_eq!(other.tokens(), [""; 2]);
}

#[test]
fn a_redirect_to_storage_describes_its_file() {
    let (hub, storage) = (Mock::single(), Mock::single());
    let facts =
        format!("x-linked-etag: \"{}\"\r\nx-linked-size: 2", hex::encode(digest(&SHA256, b"{}")));
    let moved = format!("302 X\r\nlocation: {}/{CONFIG}\r\n{facts}", storage.endpoint);
    hub.script(&[&moved, &moved]);
    assert_eq!(resolve(&hub, &[]).unwrap(), "{}");
    assert_eq!(storage.requests(), ["GET config.json 0"]);
}

#[test]
fn a_small_files_redirect_has_no_size_and_is_followed() {
    let mock = Mock::single();
    let etag = hex::encode(digest(&SHA256, b"{}"));
    mock.script(&[&format!(
        "307 X\r\nlocation: /a/b[]/c|d/e/{CONFIG}\r\nx-linked-etag: \"{etag}\""
    )]);
    assert_eq!(resolve(&mock, &[]).unwrap(), "{}");
}

#[test]
fn a_refused_connection_is_tried_again_only_once_the_hub_has_answered() {
    // Connected and not listening, so that nothing else can take its port.
    let (mock, other) = (Mock::single(), TcpListener::bind("127.0.0.1:0").unwrap());
    let deaf = TcpStream::connect(other.local_addr().unwrap()).unwrap();
    let closed = format!("http://{}", deaf.local_addr().unwrap());
    assert!(resolve(&mock, &[("HF_ENDPOINT", &closed)]).unwrap_err().contains("refused"));
    assert_eq!(pauses(), [0; 0]);
    mock.script(&[&format!("302 X\r\nlocation: {closed}/")]);
    assert!(resolve(&mock, &[]).unwrap_err().contains("refused"));
    assert_eq!(pauses(), [1, 2, 4, 8, 8]);
}

#[test]
fn a_redirect_that_leads_nowhere_is_an_error() {
    let mock = Mock::single();
    mock.script(&["302 X\r\nlocation: file:///etc/hostname"]);
    assert!(resolve(&mock, &[]).unwrap_err().ends_with("no web address"));
    mock.script(&["302 X\r\nlocation: /again"; 21]);
    assert!(resolve(&mock, &[]).unwrap_err().ends_with("in a circle"));
}

#[test]
fn a_busy_hub_is_tried_again_when_it_says_and_at_most_five_times() {
    let mock = Mock::single();
    mock.script(&["503 X"; 6]);
    assert!(resolve(&mock, &[]).unwrap_err().ends_with("it answered 503"));
    assert_eq!(pauses(), [1, 2, 4, 8, 8]);
    mock.script(&["429 X\r\nretry-after: 3600"]);
    assert!(resolve(&mock, &[]).unwrap_err().ends_with("asks for 3601 s"));
    mock.script(&[
        "429 X\r\nretry-after: 20",
        "429 X\r\nratelimit: \"resolvers\";r=0;t=55\r\nretry-after: 1",
        "500 X\r\nratelimit: \"resolvers\";r=9;t=55",
    ]);
    assert_eq!(resolve(&mock, &[]).unwrap(), "{}");
    assert_eq!(pauses(), [21, 56, 4]);
}

#[test]
fn a_mirrors_password_is_never_shown() {
    let mock = Mock::single();
    let endpoint = mock.endpoint.replace("//", "//me:hush@");
    for script in [&["403 X"][..], &["404 X"], &["503 X"; 6]] {
        mock.script(script);
        let error = resolve(&mock, &[("HF_ENDPOINT", &endpoint)]).unwrap_err();
        assert!(error.contains(&mock.endpoint) && !error.contains("hush"), "{error}");
    }
}

#[test]
fn requests_go_through_the_proxy_unless_their_host_is_exempt() {
    for (scheme, greeting, refusal) in
        [("http", b'C', &b"HTTP/1.1 403 X\r\n\r\n"[..]), ("socks5h", 5, &[5, 0xFF])]
    {
        let (mock, proxy) = (Mock::single(), TcpListener::bind("127.0.0.1:0").unwrap());
        let url = format!("{scheme}://{}", proxy.local_addr().unwrap());
        let heard = thread::spawn(move || {
            let (mut stream, mut said) = (proxy.accept().unwrap().0, [0; 999]);
            assert!(stream.read(&mut said).unwrap() > 0);
            stream.write_all(refusal).unwrap();
            said[0]
        });
        assert!(resolve(&mock, &[("ALL_PROXY", &url)]).unwrap_err().contains("through ALL_PROXY"));
        assert_eq!((heard.join().unwrap(), mock.requests().len()), (greeting, 0));
        assert!(resolve(&mock, &[("ALL_PROXY", &url), ("no_proxy", "127.0.0.0/8")]).is_ok());
    }
}
