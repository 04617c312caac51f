//! `keys new` and `keys check`.

use super::*;

#[test]
fn a_new_keys_line_has_its_secrets_digest_and_passes_the_check() {
    let shell = Shell::new();
    let made = shell.run("plimsoll keys new acme weight=3 tokens_per_minute=900 >> keys");
    let secret = made.stderr.split_whitespace().last().unwrap();
    let digest = &shell.ok(&format!("printf %s {secret} | sha256sum"))[..64];
    assert_eq!(
        shell.read("keys"),
        format!("acme sha256:{digest} weight=3 tokens_per_minute=900\n")
    );

    let second = json(&shell.ok("plimsoll keys new acme tokens_per_minute=783 --json"));
    assert_ne!(second["secret"].as_str().unwrap(), secret);
    shell.write("keys", &format!("{}{}\n", shell.read("keys"), second["line"].as_str().unwrap()));
    assert_eq!(
        shell.ok("plimsoll keys check --strict keys"),
        "acme: 2 keys, tokens_per_minute=783, weight=3\nkeys: ok\n"
    );
    assert_eq!(shell.refused("plimsoll keys new 'a b'", "the tenant's name").stdout, "");
    shell.refused("plimsoll keys new acme weight=0", "from 1 to 100");
}

#[test]
fn the_check_names_every_mistake_and_quotes_none() {
    let shell = Shell::new();
    shell.write("keys", "ann MARK expires=soon\nbo MARK2\ncy MARK2\nMARK\n");
    let found = shell.refused("plimsoll keys check keys", "would refuse").stderr;
    let causes = ["line 1: `expires=`", "line 3: line 2 has the same", "line 4: a key is"];
    assert!(causes.iter().all(|it| found.contains(it)) && !found.contains("MARK"), "{found}");
    shell.refused("plimsoll keys check absent", "absent: No such file");
    shell.ok("plimsoll keys check tests/released/a8805ac/keys");
    shell.refused("plimsoll keys check --strict tests/released/a8805ac/keys", "could be guessed");
}
