use plimsoll_capacity::Share;
use secrecy::ExposeSecret;

use super::*;

const RANDOM: &str = "6f1c0e2b9d7a48c3a5e0b7d41c9f8e23";

fn find<'a>(keys: &'a Keys, secret: &str) -> Option<&'a Key> {
    keys.find(&Digest::of(secret.as_bytes()))
}

fn key(tenant: Tenant, id: &str) -> Key {
    Key { tenant, id: id.into(), terms: Terms::default(), expires: None }
}

fn warnings(file: &str) -> Vec<String> {
    Keys::parse(file.as_bytes()).unwrap().warnings().iter().map(Warning::to_string).collect()
}

fn hashed(secret: &str) -> String {
    format!("sha256:{}", hex::encode(Digest::of(secret.as_bytes()).0))
}

#[test]
fn files_as_people_save_them_give_the_same_keys() {
    let clean = format!(
        "# keys\nann one id=a running=4 kv_share=12.5%\nann {} running=2 # new\n\nbo b64==\n",
        hashed("two")
    );
    let limits = TenantLimits { running: Some(2), queued: None, kv_share: Some(Share(1_250)) };
    let ann = Tenant { name: "ann".into(), limits };
    for file in [
        clean.clone(),
        format!("\u{feff}{}", clean.replace('\n', " \r\n")),
        clean.replace('\n', "\r"),
        clean.replace(' ', "\t").trim_end().into(),
        clean.replace(' ', "\u{a0} ").replace("12.5", "12.500"),
        clean.replace(&hashed("two"), &hashed("two").to_uppercase()),
    ] {
        let keys = Keys::parse(file.as_bytes()).unwrap();
        assert_eq!(find(&keys, "one"), Some(&key(ann.clone(), "a")));
        assert_eq!(find(&keys, "two").unwrap().tenant, ann);
        assert_eq!(find(&keys, "b64==").unwrap().tenant, Tenant::named("bo"));
        for wrong in ["", "on", "one ", "ONE", "ann", &hashed("two")] {
            assert_eq!(find(&keys, wrong), None);
        }
    }
}

#[test]
fn a_wrong_line_is_named_and_never_quoted() {
    for (line, cause) in [
        ("MARK", "a tenant, a space and a secret"),
        ("MARK, x", "the tenant's name"),
        ("Tenant Secret", "heading"),
        ("//ann MARK", "only `#` starts a comment"),
        ("// MARK", "only `#` starts a comment"),
        ("--ann MARK", "only `#` starts a comment"),
        ("; ann MARK", "only `#` starts a comment"),
        ("- MARK", "only `#` starts a comment"),
        (&format!("//ann {RANDOM}"), "only `#` starts a comment"),
        (&format!("---- {RANDOM}"), "only `#` starts a comment"),
        (&format!("-- ann {RANDOM}"), "only `#` starts a comment"),
        ("____ ____", "only `#` starts a comment"),
        ("ann MARK#1", "holds `#`"),
        ("ann \"MARK\"", "no quotes"),
        ("ann “MARK”", "ASCII"),
        ("ann id=MARK", "the secret is missing"),
        ("ann sha256:MARK", "64 hex digits"),
        (&format!("ann {}", hashed("")), "empty secret"),
        ("ann first", "line 1 has the same secret"),
        ("ann x MARK=1", "word 3 is none of"),
        ("ann x running=MARK", "whole number"),
        ("ann x running=0", "1 or more"),
        ("ann x tokens_per_minute=100,000", "plain digits"),
        ("ann x requests_per_minute=0", "1 or more"),
        ("ann x weight=101", "from 1 to 100"),
        ("ann x weight=0.5", "from 1 to 100"),
        ("ann x expires=01/02/2027", "must be a date"),
        ("ann x expires=2027-02-30", "must be a date"),
        ("ann x expires=2027-01-31T18:00", "its zone"),
        ("ann x expires=2027-01-31 18:00", "word 4 is none of"),
        ("ann x queued=-1", "0 or more"),
        ("ann x id=a id=MARK", "twice"),
        ("ann x kv_share=0.5", "% sign"),
        ("ann x kv_share=100.01%", "to 100%"),
        ("ann x kv_share=1.005%", "two decimals"),
    ] {
        let error =
            Keys::parse(format!("bo first\r\n{line}").as_bytes()).err().unwrap().to_string();
        assert!(error.starts_with("line 2: ") && error.contains(cause), "{line}: {error}");
        assert!(!error.contains("MARK"), "{error}");
    }
    assert_eq!(Keys::parse(b" \n").err(), Some(KeysError::Empty));
    assert_eq!(Keys::parse(b"a\0 \0b\0").err(), Some(KeysError::Encoding));
    assert_eq!(Keys::parse(b"# ann revoked").unwrap().count(), 0);
}

#[test]
fn rates_and_weights_are_the_tenants_and_an_expiry_is_one_keys() {
    let file = "ann a tokens_per_minute=900 weight=3 expires=2001-01-31\n\
                ann b tokens_per_minute=783 requests_per_minute=17 expires=9001-01-31T18:00+02:00\n";
    let keys = Keys::parse(file.as_bytes()).unwrap();
    let [a, b] = ["a", "b"].map(|secret| find(&keys, secret).unwrap());
    let terms = Terms {
        tokens_per_minute: Some(783),
        requests_per_minute: Some(17),
        weight: 3.try_into().ok(),
    };
    assert_eq!([a.terms, b.terms], [terms; 2]);
    assert_eq!(
        [a, b].map(|key| format!("{} {}", key.expires.unwrap(), key.has_expired())),
        ["2001-01-31T00:00:00Z true", "9001-01-31T16:00:00Z false"]
    );
    assert!(warnings(file).contains(&"line 1: the key has expired".into()));
    assert_eq!(secrets(file.as_bytes()).unwrap()[0].1.expose_secret(), "b");
}

#[test]
fn a_client_gets_one_plain_secret_for_each_tenant() {
    let file = format!("ann {}\nbo b\nann a\nbo c\n", hashed("x"));
    let found = secrets(file.as_bytes()).unwrap();
    let found: Vec<_> = found.iter().map(|(who, key)| (&*who.name, key.expose_secret())).collect();
    assert_eq!(found, [("bo", "b"), ("ann", "a")]);
}

#[test]
fn a_line_that_may_not_be_meant_as_a_key_works_with_a_warning_that_never_quotes_it() {
    for (line, cause) in [
        ("Name Token", "could be guessed"),
        ("Acme Corp", "could be guessed"),
        ("tenant_name authentication_token_value", "could be guessed"),
        ("ann 00000000000000000000", "could be guessed"),
        ("ann ${ANN_KEY_2026_PROD}", "placeholder"),
        ("ann <paste-key-number-2-here>", "placeholder"),
        ("ann sk-6f1c0e2b9d7a...8e23", "placeholder"),
        ("ann tokens_per_day=1000", "an option"),
        ("ann tokens_per_minute=9", "an option"),
        ("-ann 0b8e5d1f3a7c46e2b9d0", "comment"),
        ("--ci 0b8e5d1f3a7c46e2b9d0", "comment"),
        ("_ 0b8e5d1f3a7c46e2b9d0", "comment"),
        ("@ 0b8e5d1f3a7c46e2b9d0", "comment"),
        ("REM 0b8e5d1f3a7c46e2b9d0", "comment"),
    ] {
        let (file, (_, secret)) = (format!("bo {RANDOM}\n{line}\n"), line.split_once(' ').unwrap());
        let [warning] = &warnings(&file)[..] else { panic!("{line}: {:?}", warnings(&file)) };
        assert!(warning.starts_with("line 2: ") && warning.contains(cause), "{line}: {warning}");
        assert!(!warning.contains(secret), "{warning}");
        assert!(find(&Keys::parse(file.as_bytes()).unwrap(), secret).is_some(), "{line}");
    }
    let many: String = (0..17).map(|n| format!("ann {n}\n")).collect();
    assert!(warnings(&many)[0].starts_with("lines 1, 2, 3, 4, 5, 6, 7, 8 and 9 more: "));
}

#[test]
fn a_name_that_may_be_a_secret_works_under_a_stand_in_with_a_warning() {
    let own_secret = format!("MARK0e2b9d7a48c3 {}", hashed("MARK0e2b9d7a48c3"));
    for (line, secret) in [
        ("MARK-0123456789ab ann", "ann"),
        ("MARK2c1e-5a2b-4c57-9d53-1f6f3c1b7a10 plain-secret", "plain-secret"),
        ("MARK0e2b9d7a48c3a5e0 customer0001", "customer0001"),
        ("ann prod id=MARK0e2b9d7a48c3", "prod"),
        ("ann MARK0e2b9d7a48c3 id=my-MARK0e2b9d7a48c3", "MARK0e2b9d7a48c3"),
        (&own_secret, "MARK0e2b9d7a48c3"),
    ] {
        let file = format!("bo {RANDOM}\n{line}\n");
        let keys = Keys::parse(file.as_bytes()).unwrap();
        let logged = format!("{:?} {:?}", find(&keys, secret).unwrap(), warnings(&file));
        assert!(logged.contains("\"hidden:") && !logged.contains("MARK"), "{logged}");
        assert!(logged.contains("line 2: the tenant's name or `id=` may be a secret"), "{logged}");
        assert_eq!(find(&keys, RANDOM).unwrap().tenant, Tenant::named("bo"));
    }
}

#[test]
fn a_hidden_name_is_one_tenant_on_all_its_lines_and_no_other() {
    let [name, other] = ["0b8e5d1f3a7c46e2b9d0", "7d35b9d04f6a8c1e0b8e"];
    let file = format!("{name} {RANDOM} running=2\n{name} one\n{other} two\n");
    let keys = Keys::parse(file.as_bytes()).unwrap();
    let [sound, doubtful, apart] =
        [RANDOM, "one", "two"].map(|it| &find(&keys, it).unwrap().tenant);
    assert!(sound == doubtful && sound.name != apart.name && doubtful.limits.running == Some(2));
    let digest = Digest::of(format!("hidden:{name}").as_bytes());
    assert_eq!(*sound.name, format!("hidden:{}", &hex::encode(digest.0)[..16]));
    assert_eq!(secrets(file.as_bytes()).unwrap().len(), 2);
}

#[test]
fn sound_lines_get_no_warning() {
    let account = "0b8e5d1f3a7c46e2b9d04f6a8c1e7d35";
    for line in [
        format!("ann {RANDOM}\r\n"),
        format!("ann {RANDOM} # no line break"),
        format!("{account} {RANDOM} id=7d35b9d04f6a8c1e\n"),
        format!("{account} {}\n", hashed("short")),
        "ann@example.com q3Zr+8Kx/0aVb7Ty1Lm9Ww==\n".into(),
    ] {
        assert_eq!(warnings(&line), [""; 0], "{line}");
    }
}

#[test]
fn a_file_cut_inside_any_word_is_refused_or_warned_of() {
    let whole = format!("ann {RANDOM} running=16\nbo {} id=ci\n", hashed("two"));
    for cut in (1..whole.len()).map(|end| &whole[..end]).filter(|cut| !cut.ends_with([' ', '\n'])) {
        let is_noticed = Keys::parse(cut.as_bytes()).is_err()
            || warnings(cut).iter().any(|warning| warning.contains("cut short"));
        assert!(is_noticed, "{cut}");
    }
}

#[test]
fn the_first_releases_file_gives_the_keys_that_it_gave_then() {
    let keys = Keys::parse(include_bytes!("../../../../tests/released/a8805ac/keys")).unwrap();
    let limits = TenantLimits { running: Some(8), queued: Some(16), kv_share: Some(Share(5_000)) };
    let acme = key(Tenant { name: "acme".into(), limits }, "prod");
    assert_eq!((keys.count(), find(&keys, "first-secret-0123456789")), (3, Some(&acme)));
    let bolt = key(Tenant::named("bolt"), "c620fdf0");
    assert_eq!(find(&keys, "short"), Some(&bolt));
    assert!(matches!(keys.warnings(), [only] if only.to_string().starts_with("line 4: ")));
}
