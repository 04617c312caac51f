//! From `config.json` to a spec.

use serde_json::{Value, json};

use super::*;
use crate::config::Files;
use crate::import::{ImportError, import, name_from};
use crate::model::{Ffn, Keys, Layer};
use crate::tensors::Tensor;

/// The spec of model `m`, from a file under `tests/reference` after `edit`.
pub(super) fn imported(path: &str, edit: impl FnOnce(&mut Value)) -> Result<String, ImportError> {
    let mut config =
        serde_json::from_str(&repository_file(&format!("tests/reference/{path}"))).unwrap();
    edit(&mut config);
    import(config.to_string().as_bytes(), "m", None)
}

pub(super) fn model(spec: String) -> Model {
    crate::models(Path::new("m.plim"), &mut |_| Ok(spec.clone().into())).unwrap().remove(0)
}

#[test]
fn every_family_imports() {
    let families = ["llama", "qwen2", "qwen2_yarn", "qwen3", "qwen3_moe", "glm_moe_dsa"];
    let spec = |family| {
        format!("# {family}\n{}", imported(&format!("{family}/config.json"), |_| ()).unwrap())
    };
    insta::assert_snapshot!(families.map(spec).join("\n"));
}

#[test]
fn both_of_transformers_spellings_give_one_spec() {
    for path in ["llama/config.json", "qwen2_yarn/config.json", "qwen3_moe/config.json"] {
        let newer = imported(path, |config| {
            config["rope_parameters"] = config["rope_scaling"].take();
            config["rope_parameters"]["rope_theta"] =
                json!(config["rope_theta"].take().as_f64().unwrap() as u64);
            config["num_local_experts"] = config["num_experts"].take();
        });
        assert_eq!(newer.unwrap(), imported(path, |_| ()).unwrap());
    }
}

#[test]
fn every_spelling_of_the_layer_patterns_gives_one_spec() {
    let listed = imported("glm-5-config.json", |_| ()).unwrap();
    let by_frequency = imported("glm-5-config.json", |config| {
        config["indexer_types"].take();
        config["mlp_layer_types"].take();
    });
    let by_pattern = imported("glm-5-config.json", |config| {
        config["indexer_types"].take();
        config["index_topk_freq"] = json!(1);
        config["index_topk_pattern"] = json!(format!("FF{}", "FSSS".repeat(19)));
    });
    assert_eq!((by_frequency.unwrap(), by_pattern.unwrap()), (listed.clone(), listed.clone()));
    let glm = model(listed);
    let indexed =
        (0..78).filter(|&layer| matches!(glm.layers[layer].attention.keys(), Keys::Indexed(_)));
    assert!(indexed.eq([0, 1].into_iter().chain((2..78).step_by(4))));
    assert!(glm.matrices.name() == "fp8" && glm.unread == ["model.layers.78.*"]);

    let mixed = imported("qwen3_moe/config.json", |config| {
        config["num_hidden_layers"] = json!(8);
        config["decoder_sparse_step"] = json!(2);
        config["mlp_only_layers"] = json!([3]);
    });
    let layers = model(mixed.unwrap()).layers;
    assert!((0..8).filter(|&layer| matches!(layers[layer].ffn, Ffn::Experts(_))).eq([1, 5, 7]));
}

#[test]
fn a_setting_that_changes_the_mathematics_is_refused_by_name() {
    let cases = [
        ("llama", "model_type", json!("olmo3"), "norms only after each branch"),
        ("llama", "architectures", json!(["LlamaForSequenceClassification"]), "Classification"),
        ("llama", "hidden_act", json!("gelu"), "`hidden_act` is \"gelu\""),
        ("llama", "model_type", json!("other"), "can be written by hand"),
        ("llama", "final_logit_softcapping", json!(30), "`final_logit_softcapping`"),
        ("llama", "residual_multiplier", json!(0.2), "multipliers on branches"),
        ("gemma3_text", "attn_logit_softcapping", json!(50), "`attn_logit_softcapping`"),
        ("gemma3_text", "use_bidirectional_attention", json!(true), "not causal"),
        (
            "gemma3_text",
            "rope_parameters",
            json!({ "rope_theta": 5 }),
            "`rope_parameters.rope_theta`",
        ),
        ("gpt_oss", "swiglu_alpha", json!(1), "`swiglu_alpha`"),
        (
            "qwen2",
            "rope_scaling",
            json!({ "type": "yarn", "factor": 2, "beta": 1 }),
            "`rope_scaling.beta`",
        ),
        ("qwen2", "rope_scaling", json!("yarn"), "must be an object"),
        ("llama", "mlp_bias", json!(true), "`mlp_bias`"),
        ("llama", "sliding_window", json!(4096), "`sliding_window`"),
        ("llama", "partial_rotary_factor", json!(0.5), "`partial_rotary_factor`"),
        ("llama", "rope_scaling", json!({ "type": "dynamic", "factor": 2 }), "\"dynamic\""),
        ("llama", "original_max_position_embeddings", json!(17), "embeddings = 17"),
        ("qwen3", "rope_parameters", json!({ "full_attention": {} }), ".full_attention`"),
        ("llama", "hidden_size", json!("192"), "`hidden_size`"),
        ("llama", "vocab_size", Value::Null, "no `vocab_size`"),
        ("llama", "head_dim", json!(80), "multiple of 32"),
        ("llama", "num_hidden_layers", json!(1e9), "1,024"),
        ("llama", "rope_interleave", json!(true), "rope_interleave = true"),
        ("qwen3_moe", "routed_scaling_factor", json!(2), "routed_scaling_factor = 2"),
        ("qwen3_moe", "n_shared_experts", json!(1), "n_shared_experts = 1"),
        ("qwen2", "use_sliding_window", json!(true), "`use_sliding_window`"),
        ("qwen2", "rope_scaling", json!({ "type": "yarn", "factor": 2, "mscale": 1 }), "mscale"),
        ("qwen3", "layer_types", json!(vec!["sliding_attention"; 3]), "layer_types[2] = \"sliding"),
        ("glm_moe_dsa", "n_group", json!(3), "not 3 equal groups"),
        ("glm_moe_dsa", "scoring_func", json!("softmax"), "scoring_func = \"softmax\""),
        ("glm_moe_dsa", "attention_bias", json!(true), "`attention_bias`"),
        ("glm_moe_dsa", "indexer_types", json!(["full"]), "`indexer_types`"),
    ];
    for (family, key, value, words) in cases {
        let error =
            imported(&format!("{family}/config.json"), |config| config[key] = value).unwrap_err();
        assert!(error.to_string().contains(words), "{key}: {error}");
    }
}

#[test]
fn a_window_covers_the_layers_that_transformers_gives_it() {
    let windows = |family: &str, change: fn(&mut Value)| {
        let layers = model(imported(&format!("{family}/config.json"), change).unwrap()).layers;
        let window = |layer: &Layer| layer.attention.sliding_window().unwrap_or(0);
        layers.iter().map(window).collect::<Vec<_>>()
    };
    assert_eq!(windows("mistral", |_| ()), [37; 3]);
    assert_eq!(windows("mistral", |config| config["sliding_window"] = Value::Null), [0; 3]);
    let absent = |config: &mut Value| _ = config.as_object_mut().unwrap().remove("sliding_window");
    assert_eq!(windows("mistral", absent), [4_096; 3]);
    assert_eq!(windows("ministral", |_| ()), [16, 0, 16, 0]);
    assert_eq!(windows("qwen2", |_| ()), [0; 3]);
    assert_eq!(windows("gemma3_text", |_| ()), [37, 37, 0, 37, 37, 0, 37]);
    assert_eq!(windows("gpt_oss", |config| config["layer_types"] = Value::Null), [37, 0]);
}

#[test]
fn yarn_stretches_the_positions() {
    let spec =
        imported("qwen2_yarn/config.json", |config| config["max_position_embeddings"] = json!(256));
    assert_eq!(model(spec.unwrap()).positions, 1_024);
}

#[test]
fn a_fixtures_spec_is_what_import_writes() {
    for family in super::config::KNOWN_ONLY {
        let stored = model(repository_file(&format!("tests/fixtures/specs/{family}.plim")));
        let imported = model(imported(&format!("{family}/config.json"), |_| ()).unwrap());
        assert_eq!(Model { name: "m".into(), ..stored }, imported, "{family}");
    }
}

#[test]
fn a_file_that_transformers_saved_again_gives_the_same_spec() {
    let same = |path: &str, edit: fn(&mut Value)| {
        assert_eq!(imported(path, edit).unwrap(), imported(path, |_| ()).unwrap(), "{path}");
    };
    same("gemma3_text/config.json", |config| {
        let [full, sliding] = ["rope_theta", "rope_local_base_freq"]
            .map(|key| json!({ "rope_type": "default", "rope_theta": config[key].take() }));
        config["rope_parameters"] = json!({ "full_attention": full, "sliding_attention": sliding });
    });
    same("gemma4/config.json", |config| {
        let text = &mut config["text_config"];
        let own = json!({
            "head_dim": text["global_head_dim"].take(),
            "num_key_value_heads": text["num_global_key_value_heads"].take(),
        });
        text["per_layer_config"] = json!({ "01": own, "03": own });
    });
}

#[test]
fn a_fine_tunes_own_names_decide_its_prefix_and_whether_experts_are_stacked() {
    let names = |family: &str, saved: &[&str]| {
        let config = repository_file(&format!("tests/reference/{family}/config.json"));
        let saved: Vec<_> = saved.iter().map(|name| name.to_string()).collect();
        let files = Files { names: Some(&saved), ..Files::from(&config) };
        model(import(files, "m", None).unwrap()).tensors
    };
    let apart = ["model.language_model.layers.2.mlp.experts.11.up_proj.weight"];
    assert!(!names("qwen3_5_moe", &apart).has(Tensor::StackedGateUp));
    assert!(
        names("qwen3_moe", &["model.layers.0.mlp.experts.gate_up_proj"]).has(Tensor::StackedGateUp)
    );
    let gemma = names(
        "gemma4",
        &["text.model.embed_tokens.weight", "text.model.layers.0.experts.3.up_proj.qweight"],
    );
    assert_eq!(gemma.stem(Tensor::ExpertUp), "text.model.layers.{layer}.experts.{expert}.up_proj");
    assert_eq!(gemma.stem(Tensor::FinalNorm), "text.model.norm");
}

#[test]
fn older_words_and_nulls_mean_what_they_do_to_transformers() {
    let spec =
        |path: &str, edit: fn(&mut Value)| imported(&format!("{path}/config.json"), edit).unwrap();
    let su = spec("phi3_mini_long", |config| config["rope_scaling"]["type"] = json!("su"));
    assert_eq!(su, spec("phi3_mini_long", |_| ()));
    assert!(
        !spec("deepseek_v3", |config| config["rope_interleave"] = Value::Null)
            .contains("neighbours")
    );
    assert!(
        spec("deepseek_v3", |config| config["norm_topk_prob"] = Value::Null)
            .contains("normalise = false")
    );
    let gemma = model(spec("gemma4", |config| config["text_config"]["layer_types"] = Value::Null));
    assert!(gemma.layers.iter().map(|it| it.attention.sliding_window()).eq([
        Some(37),
        Some(37),
        Some(37),
        None
    ]));
    let stretched = spec("gemma3_text", |config| {
        config["rope_parameters"] =
            json!({ "full_attention": { "rope_type": "yarn", "factor": 4 } })
    });
    assert_eq!(model(stretched).positions, 4_096);
}

#[test]
fn a_block_that_a_family_has_by_default_is_refused_though_no_key_is_there() {
    let error = imported("gemma4/config.json", |config| {
        config["text_config"].as_object_mut().unwrap().remove("hidden_size_per_layer_input");
    });
    assert!(error.unwrap_err().to_string().contains("embeddings for each layer"));
}

#[test]
fn yarns_disputed_factor_is_applied_and_explained() {
    let spec = imported("qwen2_yarn/config.json", |config| {
        config["rope_scaling"]["attn_factor"] = json!(0.5)
    });
    let (spec, wanted) = (spec.unwrap(), 0.5 * (1.0 + 0.1 * 4f64.ln()));
    assert!(spec.contains(&format!("amplitude = {wanted}")) && spec.contains("# Yarn's"), "{spec}");
}

#[test]
fn names_are_made_valid_or_refused() {
    assert_eq!(name_from("Qwen2.5-0.5B Instruct"), "qwen2.5-0.5b-instruct");
    assert_eq!(name_from("360M (é)"), "model-360m");
    assert!(matches!(import(b"{}", "a { b", None), Err(ImportError::Name(_))));
}
