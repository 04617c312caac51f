//! How `import` and start-up read what a checkpoint says of its quantisation.

use std::collections::BTreeMap;

use plimsoll_ir::Stored;
use serde_json::{Value, json};

use super::import::model;
use super::repository_file;
use crate::config::{Files, check};
use crate::import::import;

fn config(family: &str, key: &str, quantisation: Value) -> String {
    let file = repository_file(&format!("tests/reference/{family}/config.json"));
    let mut config: Value = serde_json::from_str(&file).unwrap();
    config[key] = quantisation;
    config.to_string()
}

fn llama(quantisation: Value) -> String {
    config("llama", "quantization_config", quantisation)
}

/// The spec's `matrices`, without spaces or quotes. Start-up must accept the same files.
#[track_caller]
fn matrices<'a>(files: impl Into<Files<'a>>) -> String {
    let files = files.into();
    let spec = import(files, "m", None).unwrap_or_else(|error| panic!("{error}"));
    check(files, &model(spec.clone())).unwrap();
    let rest = spec.split_once("matrices").unwrap().1.split("\n\n").next().unwrap();
    rest.replace([' ', '\n', '"'], "").replace(",]", "]").replace(",)", ")")[1..].into()
}

fn compressed(weights: Value, more: Value) -> Value {
    let format = if weights["type"] == "int" { "pack-quantized" } else { "float-quantized" };
    let mut all = json!({
        "quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"],
        "config_groups": { "group_0": { "targets": ["Linear"], "weights": weights } },
    });
    all.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    all
}

fn four_bits(key: &str, value: Value) -> Value {
    let mut weights =
        json!({ "type": "int", "num_bits": 4, "strategy": "group", "group_size": 64 });
    weights[key] = value;
    weights
}

#[test]
fn each_tools_words_give_its_format_and_start_up_takes_no_other() {
    let eight = |strategy| json!({ "type": "float", "num_bits": 8, "strategy": strategy });
    let cases = [
        (json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }), "fp8"),
        (json!({ "quant_method": "fp8", "activation_scheme": "static" }), "fp8(scale=tensor)"),
        (json!({ "quant_algo": "FP8", "kv_cache_scheme": "FP8" }), "fp8(scale=tensor)"),
        (json!({ "quant_method": "fbgemm_fp8" }), "fp8(scale=row)"),
        (compressed(eight("channel"), json!({})), "fp8(scale=row)"),
        (
            compressed(four_bits("actorder", json!("weight")), json!({})),
            "int4(group=64,scales=bf16)",
        ),
        (json!({ "quant_method": "awq", "version": "GEMM", "group_size": -1 }), "awq(group=row)"),
        (json!({ "quant_method": "awq", "bits": 4 }), "awq(group=128)"),
        (json!({ "quant_method": "mxfp4" }), "mxfp4"),
    ];
    for (quantisation, wanted) in &cases {
        let own = llama(quantisation.clone());
        assert_eq!(matrices(&own), *wanted);
        assert_eq!(matrices(&config("llama", "compression_config", quantisation.clone())), *wanted);
        let spec = model(import(&own, "m", None).unwrap());
        for (other, theirs) in &cases {
            assert_eq!(check(&llama(other.clone()), &spec).is_ok(), theirs == wanted, "{theirs}");
        }
    }
}

#[test]
fn whatever_is_not_understood_is_refused_by_name_at_import_and_at_start_up() {
    let weights = |key, value| compressed(four_bits(key, value), json!({}));
    let beside = |more| compressed(four_bits("symmetric", json!(true)), more);
    let cases = [
        (json!({ "quant_method": "gptq", "bits": 4 }), "quant_method` is \"gptq\""),
        (json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" }), "is \"NVFP4\""),
        (json!({ "bits": 4 }), "quant_method` is absent"),
        (json!("awq"), "must be an object"),
        (json!({ "quant_method": "fp8", "fmt": "e5m2" }), ".fmt` is \"e5m2\""),
        (json!({ "quant_method": "fp8", "weight_block_size": [1, 32] }), "is [1,32]"),
        (json!({ "quant_method": "fp8", "rotation": 1 }), ".rotation` is not understood"),
        (json!({ "quant_method": "awq", "version": "gemv" }), ".version`"),
        (json!({ "quant_method": "awq", "group_size": 48 }), ".group_size` is 48"),
        (json!({ "quant_method": "awq", "modules_to_not_convert": 3 }), "a list of names"),
        (weights("actorder", json!("group")), "group_0.weights.actorder`"),
        (weights("symmetric", json!(false)), "weights.symmetric`"),
        (weights("num_bits", json!(8)), "weights.num_bits`"),
        (weights("type", json!("float")), "NVFP4"),
        (weights("curve", json!(2)), "weights.curve` is not understood"),
        (beside(json!({ "format": "marlin-24" })), ".format`"),
        (beside(json!({ "transform_config": { "a": 1 } })), ".transform_config`"),
        (beside(json!({ "config_groups": {} })), "group_0` is absent"),
    ];
    let spec = model(import(&llama(Value::Null), "m", None).unwrap());
    for (quantisation, words) in cases {
        let config = llama(quantisation);
        let errors = [
            import(&config, "m", None).unwrap_err().to_string(),
            check(&config, &spec).unwrap_err().to_string(),
        ];
        assert!(errors.iter().all(|error| error.contains(words)), "{words}: {errors:?}");
    }
}

#[test]
fn the_file_beside_the_configuration_counts_as_much_as_it_does() {
    let said = json!({ "quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*.1.mlp*"] });
    let beside = json!({ "producer": { "name": "modelopt" }, "quantization": said }).to_string();
    let [plain, awq] = [Value::Null, json!({ "quant_method": "awq" })].map(llama);
    let files = Files { quantisation: Some(beside.as_bytes()), ..Files::from(&plain) };
    assert_eq!(matrices(files), "fp8(scale=tensor,except=[*.1.mlp*])");
    assert!(import(files, "m", None).unwrap().contains("# The KV cache stays"));
    let error = check(files, &model(import(&plain, "m", None).unwrap())).unwrap_err();
    assert!(error.to_string().contains("has float, but the checkpoint has hf_quant_config.json"));
    let error = import(Files { config: awq.as_bytes(), ..files }, "m", None).unwrap_err();
    assert!(error.to_string().contains("for awq(group = 128), but"), "{error}");
    let error = import(Files { quantisation: Some(b"{"), ..files }, "m", None).unwrap_err();
    assert!(error.to_string().contains("hf_quant_config.json cannot be read"), "{error}");
}

#[test]
fn only_the_patterns_that_name_a_matrix_are_kept() {
    let ignoring =
        |ignore| llama(compressed(four_bits("group_size", json!(32)), json!({ "ignore": ignore })));
    let lists = |ignore| matrices(&ignoring(ignore)).replace("int4(group=32,scales=bf16", "");
    assert_eq!(
        lists(json!(["gate", "re:.*mlp.gate$", "re:visual.*", "model.norm"])),
        ",also=[lm_head])"
    );
    assert_eq!(
        lists(json!(["re:.*head", "re:.*mlp\\.(up|down|side)_proj$"])),
        ",except=[*mlp.down_proj,*mlp.up_proj])"
    );
    let each = (0..3).map(|layer| format!("model.layers.{layer}.self_attn"));
    let listed = Vec::from_iter(each.chain(["lm_head".into(), "model.layers.1.mlp".into()]));
    assert_eq!(lists(json!(listed)), ",except=[model.layers.*.self_attn,model.layers.1.mlp])");
    let error = import(&ignoring(json!(["re:(?!mlp).*"])), "m", None).unwrap_err();
    assert!(error.to_string().contains("\"re:(?!mlp).*\" is not understood"), "{error}");
}

#[test]
fn what_tools_write_beside_their_formats_is_understood() {
    let fp8 =
        json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp8" });
    assert_eq!(matrices(&llama(fp8)), "fp8");
    let awq = json!({ "quant_method": "awq", "sym": true, "damp_percent": 0.1, "modules_to_not_convert": ["model.layers.0."] });
    assert_eq!(matrices(&llama(awq)), "awq(group=128,except=[model.layers.0])");
    let dense = json!({ "sparsity_config": { "format": "dense" }, "ignore": ["lm_head"] });
    let wide = compressed(four_bits("scale_dtype", json!("torch.float32")), dense);
    assert!(!matrices(&llama(wide.clone())).contains("bf16"));
    let gates = matrices(&config("qwen3_5", "quantization_config", wide));
    assert!(
        gates.contains("layers.*.linear_attn.in_proj_a") && !gates.contains("lm_head"),
        "{gates}"
    );
}

#[test]
fn the_tensors_decide_where_they_are_at_hand() {
    let mut tensors = BTreeMap::new();
    for layer in 0..3 {
        let module = |name| format!("model.layers.{layer}.{name}");
        tensors.insert(module("self_attn.q_proj.weight"), "F16".to_owned());
        tensors.insert(module("mlp.gate.qweight"), "I32".into());
        let (ending, dtype) = if layer == 2 { ("weight", "F16") } else { ("qweight", "I32") };
        tensors.insert(format!("{}.{ending}", module("mlp.experts.0.down_proj")), dtype.into());
    }
    let said = json!({ "quant_method": "awq", "modules_to_not_convert": ["o_proj"] });
    let [awq, plain] = [said, Value::Null].map(|it| config("qwen3_moe", "quantization_config", it));
    let files = Files { tensors: Some(&tensors), ..Files::from(&awq) };
    let spec = model(import(files, "m", None).unwrap());
    let is_quantised = |module, layer| {
        spec.stored(&format!("model.layers.{{layer}}.{module}.weight"), layer)
            == Some(Stored::awq(128))
    };
    let down = "mlp.experts.{expert}.down_proj";
    let cases =
        [(down, 1), (down, 2), ("self_attn.q_proj", 1), ("self_attn.o_proj", 1), ("mlp.gate", 1)];
    assert_eq!(
        cases.map(|(module, layer)| is_quantised(module, layer)),
        [true, false, false, true, true]
    );
    assert!(spec.exceptions(0) == spec.exceptions(1) && spec.exceptions(1) != spec.exceptions(2));
    let error = import(Files { config: plain.as_bytes(), ..files }, "m", None).unwrap_err();
    assert!(error.to_string().contains("is quantised, but no file says how"), "{error}");
}
