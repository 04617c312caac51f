//! Which variable wins, and what a wrong one says.

use super::*;

#[test]
fn the_most_particular_folder_is_the_cache_and_an_empty_variable_is_unset() {
    let mut variables = vec![("HOME", "/h"), ("DISK", "/d")];
    for (name, value, cache) in [
        ("HF_HUB_CACHE", "", "/h/.cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "/x", "/x/huggingface/hub"),
        ("HF_HOME", "~", "/h/hub"),
        ("HUGGINGFACE_HUB_CACHE", "${DISK}/old", "/d/old"),
        ("HF_HUB_CACHE", "~/$UNSET", "/h/$UNSET"),
    ] {
        variables.push((name, value));
        assert_eq!(environment(&variables).cache().unwrap(), Path::new(cache));
    }
    assert_eq!(
        environment(&[("XDG_CACHE_HOME", "/x")]).cache().unwrap(),
        Path::new("/x/huggingface/hub")
    );
    assert_eq!(environment(&[]).cache(), None);
}

#[test]
fn the_hubs_own_switch_for_offline_wins() {
    let offline =
        |hub| environment(&[("HF_HUB_OFFLINE", hub), ("TRANSFORMERS_OFFLINE", "1")]).offline();
    assert_eq!(
        ["", "0", "Yes"].map(offline),
        [Some("TRANSFORMERS_OFFLINE"), None, Some("HF_HUB_OFFLINE")]
    );
}

#[test]
fn a_token_comes_from_the_first_place_that_has_one() {
    let home = TempDir::new().unwrap();
    let file = |name: &str, text: &str| {
        fs::write(home.path().join(name), text).unwrap();
        home.path().join(name).display().to_string()
    };
    file("token", "saved\n");
    let (empty, typed) = (file("empty", "\n"), file("typed", "\u{feff}typed\r\n"));
    let mut variables = vec![("HF_HOME", home.path().to_str().unwrap())];
    for (name, value, token) in [
        ("HF_TOKEN", "", Some("saved")),
        ("HF_TOKEN_PATH", &empty, None),
        ("HF_TOKEN_PATH", &typed, Some("typed")),
        ("HUGGING_FACE_HUB_TOKEN", "old", Some("old")),
        ("HF_TOKEN", "new\n", Some("new")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", None),
    ] {
        variables.push((name, value));
        assert_eq!(environment(&variables).token().unwrap().as_deref(), token);
    }
}

#[test]
fn the_schemes_proxy_wins_and_lower_case_before_upper() {
    let chosen = |variables: &[(&str, &str)], is_tls| {
        environment(variables).proxy(is_tls, "hub.test").unwrap().map(|(name, _)| name)
    };
    let mut variables = vec![("HTTP_PROXY", "proxy.test:1")];
    assert_eq!(chosen(&variables, true), None);
    for name in ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy"] {
        variables.push((name, "http://proxy.test:1"));
        assert_eq!(
            [true, false].map(|it| chosen(&variables, it)),
            [Some(name), Some("HTTP_PROXY")]
        );
    }
}

#[test]
fn no_proxy_takes_domains_addresses_and_networks() {
    let is_direct = |list, host| {
        let variables = [("ALL_PROXY", "proxy.test:1"), ("NO_PROXY", list)];
        environment(&variables).proxy(true, host).unwrap().is_none()
    };
    let list = "Corp.test, .lan.test,*.wan.test 192.0.2.0/24,::1,2.1";
    for host in ["corp.test", "a.CORP.test.", "lan.test", "a.wan.test", "192.0.2.7", "[::1]"] {
        assert!(is_direct(list, host), "{host}");
    }
    for host in ["xcorp.test", "corp.test.example", "198.51.2.1", "[::2]"] {
        assert!(!is_direct(list, host) && is_direct("*", host), "{host}");
    }
}

#[test]
fn an_empty_name_for_the_certificates_leaves_the_systems() {
    let roots = environment(&[("SSL_CERT_FILE", "")]).roots().unwrap();
    assert!(matches!(roots, ureq::tls::RootCerts::Specific(all) if !all.is_empty()));
}

#[test]
fn a_wrong_setting_is_named_without_its_secret_and_only_when_a_request_needs_it() {
    let mock = Mock::single();
    let wrong = [
        ("HF_ENDPOINT", "hush@mirror.test"),
        ("HF_TOKEN", "hush hush"),
        ("http_proxy", "ftp://me:hush@proxy.test"),
        ("HF_HUB_ETAG_TIMEOUT", "soon"),
        ("CURL_CA_BUNDLE", "/dev/null"),
    ];
    for (name, value) in wrong {
        let error =
            mock.hub(&[(name, value)]).snapshot("org/model", COMMIT).unwrap_err().to_string();
        assert!(error.contains(name) && !error.contains("hush"), "{error}");
    }
    assert_eq!(mock.snapshot().unwrap(), mock.hub(&wrong).snapshot("org/model", COMMIT).unwrap());
}
