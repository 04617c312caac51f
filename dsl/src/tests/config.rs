//! Whether a `config.json` agrees with a spec, as start-up asks.

use serde_json::{Value, json};

use super::import::{imported, model};
use super::*;

const FAMILIES: [&str; 9] = [
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen2_yarn",
    "qwen3",
    "qwen3_moe",
    "glm_moe_dsa",
    "glm_fp8",
];

/// Those whose blocks follow from their names, and not from their keys alone.
pub(super) const KNOWN_ONLY: [&str; 8] = [
    "deepseek_v3",
    "gemma2",
    "gemma3_text",
    "gemma4",
    "gpt_oss",
    "phi3_mini_long",
    "qwen3_5",
    "qwen3_5_moe",
];

fn spec_of(family: &str) -> String {
    imported(&format!("{family}/config.json"), |_| ()).unwrap()
}

/// Holds a spec to a family's configuration, with `changes` to its keys.
fn held(spec: &str, family: &str, changes: Value) -> Result<(), String> {
    let mut config: Value =
        serde_json::from_str(&repository_file(&format!("tests/reference/{family}/config.json")))
            .unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    // Through the form that a binary carries.
    let model = serde_json::from_str(&model(spec.into()).to_json()).unwrap();
    crate::config::check(config.to_string().as_bytes(), &model).map_err(|error| error.to_string())
}

fn unknown_family() -> Value {
    json!({ "model_type": "other", "architectures": ["OtherForCausalLM"] })
}

#[test]
fn a_spec_agrees_with_its_own_configuration_under_any_name_and_with_no_other() {
    for family in FAMILIES {
        let spec = spec_of(family);
        held(&spec, family, unknown_family()).unwrap();
        held(&spec, family, json!({ "model_type": null, "architectures": null })).unwrap();
        for other in FAMILIES {
            let agrees = other == family || (family, other) == ("qwen2_yarn", "qwen2");
            assert_eq!(held(&spec, other, json!({})).is_ok(), agrees, "{family} {other}");
        }
    }
}

#[test]
fn every_number_that_changes_the_imported_spec_is_a_difference_by_name() {
    for family in FAMILIES {
        let (spec, path) = (spec_of(family), format!("{family}/config.json"));
        let config: Value =
            serde_json::from_str(&repository_file(&format!("tests/reference/{path}"))).unwrap();
        let mut differences = 0;
        for (key, value) in config.as_object().unwrap() {
            let changed = match value {
                Value::Bool(flag) => json!(!flag),
                Value::Number(number) => json!(number.as_f64().unwrap() * 2.0),
                _ => continue,
            };
            // These only allow more, or decide which tensors exist.
            let others = "max_position_embeddings decoder_sparse_step num_nextn_predict_layers";
            let is_same = imported(&path, |config| config[key] = changed.clone())
                .is_ok_and(|other| other == spec);
            let ties = key == "tie_word_embeddings" && changed == true;
            if !is_same && !others.contains(key) && !ties {
                let error = held(&spec, family, json!({ key: changed })).expect_err(key);
                assert!(error.contains(key), "{key}: {error}");
                differences += 1;
            }
        }
        assert!(differences >= 8, "{family}: {differences}");
    }
}

#[test]
fn a_difference_names_the_key_and_both_values() {
    let cases = [
        ("llama", json!({ "vocab_size": 417 }), "has 416, but config.json has vocab_size = 417"),
        ("llama", json!({ "vocab_size": "416" }), "has 416, and `vocab_size` is \"416\", but must"),
        ("llama", json!({ "rope_theta": null }), "has 500_000, but config.json has no rope_theta"),
        ("llama", json!({ "rope_scaling": null }), "has llama3, but config.json has no rope_scal"),
        ("llama", json!({ "rope_parameters": { "rope_theta": 5 } }), "also rope_parameters.rope_"),
        ("llama", json!({ "max_position_embeddings": 783 }), "has 1024 tokens, but config.json"),
        ("llama", json!({ "index_topk": 17 }), "index_topk = 17"),
        (
            "llama",
            json!({ "mlp_layer_types": ["dense", "sparse", "dense"] }),
            "has swiglu, but config.json has mlp_layer_types[1] = \"sparse\"",
        ),
        (
            "mistral",
            json!({ "sliding_window": 38 }),
            "has 37 tokens, but config.json has sliding_w",
        ),
        ("mistral", json!({ "sliding_window": null }), "but config.json has sliding_window = null"),
        ("mistral", json!({ "sliding_window": 0 }), "is 0, but must be a positive whole number"),
        (
            "mistral",
            json!({ "hidden_act": "gelu_new" }),
            "has swiglu, but config.json has hidden_a",
        ),
        ("glm_fp8", json!({ "quantization_config": null }), "has fp8, but config.json has no qu"),
    ];
    let geglu = spec_of("llama").replace("swiglu", "geglu");
    let error = held(&geglu, "llama", json!({ "hidden_act": null })).unwrap_err();
    assert!(error.contains("which means swiglu"), "{error}");
    for (family, changes, words) in cases {
        let error = held(&spec_of(family), family, changes).unwrap_err();
        assert_eq!(error.matches(words).count(), 1, "{words}: {error}");
    }
}

#[test]
fn rounding_fewer_positions_and_what_only_tensors_can_judge_are_no_difference() {
    let spec = spec_of("llama");
    held(&spec, "llama", json!({ "rope_theta": 500_000.01, "max_position_embeddings": 1_025 }))
        .unwrap();
    held(&spec, "llama", json!({ "num_key_value_heads": null, "intermediate_size": null }))
        .unwrap();
    held(&spec_of("qwen2_yarn"), "qwen2_yarn", json!({ "max_position_embeddings": 256 })).unwrap();
}

#[test]
fn only_a_known_family_has_a_default_for_the_indexers_pairing() {
    let halves = imported("glm_moe_dsa/config.json", |config| {
        config["indexer_rope_interleave"] = json!(false)
    });
    let (halves, mut changes) = (halves.unwrap(), unknown_family());
    changes["indexer_rope_interleave"] = Value::Null;
    held(&halves, "glm_moe_dsa", changes).unwrap();
    let error = held(&halves, "glm_moe_dsa", json!({ "indexer_rope_interleave": null }));
    assert!(error.unwrap_err().contains("no indexer_rope_interleave, which means neighbours"));
}

#[test]
fn a_spec_may_untie_a_head_that_its_configuration_ties_but_not_the_reverse() {
    assert_eq!(held(&spec_of("llama"), "llama", json!({"tie_word_embeddings": true})), Ok(()));
    let error = held(&spec_of("qwen2"), "qwen2", json!({"tie_word_embeddings": false}));
    assert!(error.unwrap_err().contains("`head` of `model`: the spec has tied"));
}

#[test]
fn a_spec_that_drops_any_block_or_argument_of_its_family_is_refused() {
    // These add tensors or change their shapes, so loading refuses them.
    let seen_in_tensors =
        "sinks gated bias qkv_bias output_bias qk_norm shared_gate own_norms shared_width";
    for family in KNOWN_ONLY {
        let (spec, mut refused) = (spec_of(family), 0);
        held(&spec, family, json!({})).unwrap();
        let layers = &spec[..spec.find("tensors {").unwrap_or(spec.len())];
        for line in layers.lines().filter(|line| line.contains(" = ") && !line.contains('(')) {
            let (key, without) = (line.split_whitespace().next().unwrap(), spec.replace(line, ""));
            let is_valid =
                crate::models(Path::new("m.plim"), &mut |_| Ok(without.clone().into())).is_ok();
            if is_valid && key != "unread" && !seen_in_tensors.split(' ').any(|it| it == key) {
                assert!(held(&without, family, json!({})).is_err(), "{family}: {line}");
                refused += 1;
            }
        }
        assert!(refused > 0 || family.starts_with("qwen3_5"), "{family}");
    }
    let error =
        held(&spec_of("qwen3_5").replace(", offset = 1", ""), "qwen3_5", json!({})).unwrap_err();
    assert!(error.contains("model_type = \"qwen3_5\", which means 1"), "{error}");
}

#[test]
fn an_operator_may_add_yarn_from_the_positions_that_the_checkpoint_has() {
    let plain = |most: u32| json!({ "rope_scaling": null, "max_position_embeddings": most });
    held(&spec_of("qwen2_yarn"), "qwen2_yarn", plain(256)).unwrap();
    held(&spec_of("deepseek_v3"), "deepseek_v3", plain(512)).unwrap();
    assert!(
        held(&spec_of("qwen2_yarn"), "qwen2_yarn", plain(255)).unwrap_err().contains("has yarn")
    );
}

#[test]
fn a_spec_may_follow_either_side_on_yarns_disputed_factor() {
    let scaling = json!({ "type": "yarn", "factor": 4, "original_max_position_embeddings": 256, "attn_factor": 0.5 });
    let amplitude = |it: &str| {
        let spec = spec_of("qwen2_yarn").replace("factor = 4,", &format!("factor = 4, {it}"));
        held(&spec, "qwen2_yarn", json!({ "rope_scaling": scaling })).is_ok()
    };
    assert_eq!(
        ["", "amplitude = 0.5693147,", "amplitude = 0.7,"].map(amplitude),
        [true, true, false]
    );
}

#[test]
fn a_tied_head_and_ropes_table_may_go_unread() {
    assert_eq!(plan(SPEC).model.unread_tensors(), ["*.rotary_emb.inv_freq", "lm_head.weight"]);
}
