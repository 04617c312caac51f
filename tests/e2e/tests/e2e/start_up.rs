//! What stops a server from starting, and the binary's other commands.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::num::NonZero;
use std::process::{Command, Stdio};

use plimsoll::embed::{Chat, Event, Request, Tenant};
use serde_json::{Value, json};

use crate::harness::{Fixture, tests_path};
use crate::operator::{Folder, signal_process};

#[track_caller]
fn refuses(fixture: &Fixture, arguments: &[&str], words: &[&str]) {
    let said = fixture.try_serve(arguments).err().expect("the server started");
    assert!(words.iter().all(|word| said.contains(word)), "{words:?} are not all in: {said}");
    assert!(!said.contains("panicked"), "{said}");
}

fn original(name: &str) -> Vec<u8> {
    fs::read(tests_path("reference/llama").join(name)).unwrap()
}

/// The llama fixture, on a copy of its checkpoint.
fn copy() -> (Folder, Fixture) {
    let dir = Folder::new();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"] {
        dir.replace(name, original(name));
    }
    let fixture = Fixture::cpu("llama").env("PLIMSOLL_WEIGHTS", dir.path(""));
    (dir, fixture)
}

/// The checkpoint's tensors, after an edit to their header. `more` bytes follow the data.
fn with_header(more: usize, edit: impl FnOnce(&mut Value, usize)) -> Vec<u8> {
    [edited(&original("model.safetensors"), edit), vec![0; more]].concat()
}

fn edited(file: &[u8], edit: impl FnOnce(&mut Value, usize)) -> Vec<u8> {
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header = serde_json::from_slice(header).unwrap();
    edit(&mut header, data.len());
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn stdout(fixture: &Fixture, arguments: &[&str]) -> String {
    let output = fixture.command().args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn weights_that_differ_from_the_spec_are_refused_by_name() {
    let (dir, fixture) = copy();
    const UP: &str = "model.layers.1.mlp.up_proj.weight";
    let renamed = with_header(0, |header, _| {
        header["other"] = header.as_object_mut().unwrap().remove(UP).unwrap()
    });
    let transposed = with_header(0, |header, _| header[UP]["shape"] = json!([192, 352]));
    let biased = with_header(2, |header, end| {
        header["a.bias"] = json!({"dtype": "BF16", "shape": [1], "data_offsets": [end, end + 2]});
    });
    for (file, words) in [
        (renamed, &[UP, "lacks"][..]),
        (transposed, &[UP, "[192, 352]", "[352, 192]"]),
        (biased, &["no use for a.bias"]),
        (original("model.safetensors")[..99_999].to_vec(), &["cut short", "99999"]),
    ] {
        dir.replace("model.safetensors", file);
        refuses(&fixture, &[], words);
    }
    fs::rename(dir.path("model.safetensors"), dir.path("pytorch_model.bin")).unwrap();
    refuses(&fixture, &[], &["pytorch_model.bin is a pickle"]);
    refuses(&fixture, &["--weights", &dir.path("absent")], &["absent", "No such file"]);
}

#[test]
fn a_weight_that_is_not_finite_is_refused_by_name() {
    let (dir, fixture) = copy();
    const UP: &str = "model.layers.1.mlp.up_proj.weight";
    let mut from_end = 0;
    let mut file = with_header(0, |header, length| {
        from_end = length - header[UP]["data_offsets"][1].as_u64().unwrap() as usize;
    });
    let end = file.len() - from_end;
    // A bf16 NaN, and minus infinity.
    for bits in [0x7FC0u16, 0xFF80] {
        file[end - 2..end].copy_from_slice(&bits.to_le_bytes());
        dir.replace("model.safetensors", &file);
        for name in ["llama", "llama_f32", "llama_int8"] {
            refuses(&fixture.clone().env("FIXTURE", name), &[], &[UP, "not finite"]);
        }
        #[cfg(feature = "gpu")]
        refuses(
            &Fixture::gpu("llama").env("PLIMSOLL_WEIGHTS", dir.path("")),
            &[],
            &[UP, "not finite"],
        );
    }
}

#[test]
fn a_configuration_that_differs_from_the_spec_is_refused_with_every_difference() {
    let (dir, fixture) = copy();
    let mut config: Value = serde_json::from_slice(&original("config.json")).unwrap();
    (config["rope_theta"], config["rms_norm_eps"]) = (json!(10_000), json!(0.5));
    dir.replace("config.json", config.to_string());
    refuses(&fixture, &[], &["rope_theta = 10000", "500_000", "rms_norm_eps = 0.5"]);
    // transformers then takes the trained positions for the original ones.
    config["rope_scaling"]["original_max_position_embeddings"].take();
    dir.replace("config.json", config.to_string());
    refuses(
        &fixture,
        &[],
        &["`original` of `llama3`: the spec has 128", "has max_position_embeddings"],
    );
    dir.replace("config.json", original("config.json"));
    fs::remove_file(dir.path("tokenizer.json")).unwrap();
    refuses(&fixture, &[], &["tokenizer.json"]);
}

#[test]
fn a_tied_model_refuses_a_head_that_was_trained_apart() {
    let (dir, reference) = (Folder::new(), tests_path("reference/qwen2"));
    for name in ["config.json", "tokenizer.json"] {
        dir.replace(name, fs::read(reference.join(name)).unwrap());
    }
    let file = fs::read(reference.join("model.safetensors")).unwrap();
    let mut bytes = 0;
    let mut file = edited(&file, |header, end| {
        let mut head = header["model.embed_tokens.weight"].clone();
        let [from, to] = [0, 1].map(|at| head["data_offsets"][at].as_u64().unwrap() as usize);
        bytes = to - from;
        head["data_offsets"] = json!([end, end + bytes]);
        header["lm_head.weight"] = head;
    });
    file.resize(file.len() + bytes, 0);
    dir.replace("model.safetensors", file);
    let fixture = Fixture::cpu("qwen2").env("PLIMSOLL_WEIGHTS", dir.path(""));
    refuses(&fixture, &[], &["lm_head.weight differs", "head = untied"]);
}

#[test]
fn an_empty_variable_is_unset() {
    let names = ["CHAT_TEMPLATE", "DRAIN_TIMEOUT", "SERVED_MODEL_NAME", "ROLE", "REQUIRE_SANDBOX"];
    let empty = |fixture: Fixture, name: &&str| fixture.env(&format!("PLIMSOLL_{name}"), "");
    let server = names.iter().fold(Fixture::cpu("llama"), empty).serve(&[]);
    assert_eq!(server.client.get("/health").0, 200);
}

#[test]
fn a_sighup_while_it_starts_does_not_end_the_server() {
    let dir = Folder::new();
    let template = dir.path("template");
    assert!(Command::new("mkfifo").arg(&template).status().unwrap().success());
    let mut command = Fixture::cpu("llama").command();
    command.args(["serve", "--listen", "127.0.0.1:0", "--chat-template", &template]);
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    // The server waits at this pipe until it is closed.
    let mut pipe = fs::File::create(&template).unwrap();
    signal_process(&child, libc::SIGHUP);
    _ = pipe.write_all(b"{{ messages[0].content }}");
    drop(pipe);
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let listened = log.any(|line| line.unwrap().contains("listening on"));
    _ = child.kill();
    let status = child.wait().unwrap();
    assert!(listened, "{status}");
}

#[test]
fn weights_that_are_cut_while_they_load_are_an_error_and_not_a_signal() {
    let (dir, fixture) = copy();
    let config = dir.path("config.json");
    fs::remove_file(&config).unwrap();
    assert!(Command::new("mkfifo").arg(&config).status().unwrap().success());
    let child = fixture.serving(&[]).stderr(Stdio::piped()).spawn().unwrap();
    // The server has mapped its weights, and waits at this pipe until it is closed.
    let mut pipe = fs::File::create(&config).unwrap();
    fs::write(dir.path("model.safetensors"), "").unwrap();
    dir.replace("config.json", original("config.json"));
    pipe.write_all(&original("config.json")).unwrap();
    drop(pipe);
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{said}");
    assert!(said.contains("model.safetensors changed while the model was loading"), "{said}");
}

#[test]
fn with_weights_or_offline_the_hub_is_never_asked() {
    let (hub, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), Folder::new());
    let fixture = (Fixture::cpu("smollm2").env("HF_HUB_CACHE", home.path("hub")))
        .env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    refuses(&fixture, &["--weights", &home.path("")], &["holds no weights"]);
    refuses(&fixture.env("HF_HUB_OFFLINE", "1"), &[], &["not in the cache", "HF_HUB_OFFLINE"]);
    hub.set_nonblocking(true).unwrap();
    assert!(hub.accept().is_err());
}

#[test]
fn the_fingerprint_follows_what_changes_answers_and_a_digest_pins_the_weights() {
    let (dir, fixture) = copy();
    let version = |fixture: &Fixture, arguments: &[&str]| -> Value {
        serde_json::from_str(&fixture.serve(arguments).client.get("/version").1).unwrap()
    };
    let first = version(&fixture, &[]);
    let pin = ["--weights-digest", first["weights_digest"].as_str().unwrap()];
    assert_eq!(version(&fixture.clone().env("PLIMSOLL_THREADS", "2"), &pin), first);

    let template = dir.replace("other.jinja", "{{ messages[0].content }}");
    let others = [
        version(&fixture, &["--chat-template", &template]),
        version(&fixture.clone().env("FIXTURE", "llama_f32"), &pin),
    ];
    assert!(others.iter().all(|other| other["fingerprint"] != first["fingerprint"]));

    fs::create_dir(dir.path("additional_chat_templates")).unwrap();
    let tools = |source| fs::write(dir.path("additional_chat_templates/tool_use.jinja"), source);
    tools("one").unwrap();
    assert_eq!(version(&fixture, &pin), first);
    let second = version(&fixture, &[]);
    assert_ne!(second["fingerprint"], first["fingerprint"]);
    let longer = ["--weights-digest", second["weights_digest"].as_str().unwrap()];
    assert_eq!(version(&fixture, &longer), second);
    tools("two").unwrap();
    refuses(&fixture, &longer, &["the weights' digest is blake3:"]);

    let mut tensors = original("model.safetensors");
    *tensors.iter_mut().nth_back(1).unwrap() ^= 1;
    dir.replace("model.safetensors", tensors);
    assert_ne!(version(&fixture, &[])["fingerprint"], first["fingerprint"]);
    refuses(&fixture, &pin, &["the weights' digest is blake3:", pin[1]]);
}

#[test]
fn unsafe_or_contradictory_settings_are_refused() {
    let (dir, fixture) = (Folder::new(), Fixture::cpu("llama"));
    let serve = |address: &str| {
        // There are no weights here, so it would stop before listening even if the guard were gone.
        let arguments = ["serve", "--listen", address, "--weights", &dir.path("")];
        String::from_utf8(fixture.command().args(arguments).output().unwrap().stderr).unwrap()
    };
    assert!(serve("0.0.0.0:0").contains("not a loopback address"));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(serve(&taken.local_addr().unwrap().to_string()).contains("cannot listen"));

    let keys = dir.replace("keys", "ann a\nbo\n");
    refuses(&fixture, &["--keys", &keys], &[&keys, "line 2"]);
    refuses(&fixture, &["--keys", &keys, "--no-auth"], &["contradicts"]);
    refuses(&fixture, &["--keys", &dir.replace("keys", "# none\n")], &["no keys"]);
    refuses(&fixture, &["--tls-cert", &keys, "--tls-key", &keys], &["no valid PEM certificate"]);
    refuses(&fixture, &["--audit-log", &dir.path("")], &["cannot open the audit log"]);
    refuses(&fixture, &["--role", "decode"], &["takes no role"]);
    refuses(&fixture, &["--random-weights"], &["unexpected argument"]);
    refuses(
        &fixture.env("PLIMSOLL_QUEUE_TIMEOUT", "soon"),
        &[],
        &["--queue-timeout", "such as 30s"],
    );
}

#[test]
fn generate_prints_what_the_server_answers() {
    let fixture = Fixture::cpu("llama");
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let body = json!({"messages": messages, "max_tokens": 17, "temperature": 0});
    let (_, reply) = fixture.serve(&[]).client.post("/v1/chat/completions", &body);
    let printed =
        stdout(&fixture, &["generate", "Hello", "--max-tokens", "17", "--temperature", "0"]);
    assert_eq!(printed.strip_suffix('\n'), reply["choices"][0]["message"]["content"].as_str());
}

#[test]
fn an_embedded_engine_answers_as_the_server_does() {
    let deployment = plimsoll_fixtures::cpu().into_iter().find(|it| it.name == "llama").unwrap();
    let mut options = plimsoll::LoadOptions::default();
    (options.weights, options.threads) = (Some(tests_path("reference/llama")), NonZero::new(1));
    let model = deployment.load(&options).unwrap();
    let prompt = model.text.encode_chat(&Chat::user("Hello"), 1_024).unwrap();
    let request = Request { prompt: prompt.clone().into(), max_tokens: 17, ..Request::default() };
    let events = model.engine.run(&Tenant::named("me"), request).unwrap();
    let token = |event| if let Event::Token(token) = event { Some(token.id) } else { None };
    let tokens: Vec<_> = events.into_iter().filter_map(token).collect();
    assert_eq!(
        json!(tokens),
        Fixture::cpu("llama").serve(&[]).client.answer(&prompt, 17)["token_ids"]
    );
}

#[test]
fn selftest_and_bench_run_on_random_weights_and_allocate_what_was_planned() {
    let fixture = Fixture::cpu("llama").env("PLIMSOLL_WEIGHTS", "absent").env("PLIMSOLL_JSON", "1");
    let report = |arguments| serde_json::from_str::<Value>(&stdout(&fixture, arguments)).unwrap();
    assert!(report(&["plan"]).is_object());

    let selftest = report(&["selftest", "--random-weights"]);
    assert_eq!(selftest["passed"], true);
    let memory = selftest["memory"].as_array().unwrap();
    assert!(memory.len() == 3 && memory.iter().all(|it| it["allocated"] == it["planned"]));

    let bench = report(&[
        "bench",
        "--random-weights",
        "--rounds",
        "1",
        "--row",
        "1x17+15,2x783+0",
        "--flood",
    ]);
    assert_eq!(bench["rows"][0]["name"], "decode 1x17+15");
    let figure = |name| bench["rows"][1][name].as_f64().unwrap();
    assert_eq!((figure("tokens_per_second") * figure("seconds")).round(), 2.0 * 783.0);
    assert_eq!(bench["flood"]["probes"], 10);
}

#[test]
fn bench_times_a_stream_beside_a_long_prompt_and_beside_schemas() {
    let (dir, fixture) = (Folder::new(), Fixture::cpu("llama").env("PLIMSOLL_JSON", "1"));
    let schema = dir.replace("schema.json", "\u{feff}{\"type\": \"array\"}");
    let report = stdout(&fixture, &["bench", "--rounds", "1", "--flood", "--schemas", &schema]);
    let gaps = &serde_json::from_str::<Value>(&report).unwrap()["gaps"];
    assert_eq!(
        [&gaps[0]["beside"], &gaps[1]["beside"]],
        ["a prompt of 1023 tokens", "the schemas"]
    );
    assert!(gaps[0]["speed_kept"].as_f64() > Some(0.0) && gaps[1]["tokens"].as_u64() > Some(1));
}
