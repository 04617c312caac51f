//! Each tool's keys. A reader returns `None` only after a refusal.

use plimsoll_ir::{Element, Scales, Stored};

use super::Declared;
use super::object::Object;
use crate::model::DIMENSION_MULTIPLE;

const BY_ROW: Stored = Stored::fp8([1, Scales::WHOLE]);
const BY_TENSOR: Stored = Stored::fp8([Scales::WHOLE; 2]);

/// `scales` is what a format that does not fix its scales' type should hold them as.
pub(super) fn read(
    object: &mut Object,
    scales: Element,
    declared: &mut Declared,
) -> Option<Stored> {
    for key in ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"] {
        declared.ignored.extend(object.names(key));
    }
    for key in ["kv_cache_scheme", "kv_cache_quant_algo"] {
        declared.cache |= object.text(key).is_some_and(|scheme| scheme != "none");
    }
    object.only("dequantize", &["false"], "weights are never expanded at load");
    let has_algorithm = object.get("quant_algo").is_some();
    match object.text("quant_method").as_deref() {
        Some("modelopt") => model_optimizer(object, declared),
        None if has_algorithm => model_optimizer(object, declared),
        _ if has_algorithm => object.refuse_all("quant_method", "\"modelopt\" beside `quant_algo`"),
        Some("fp8") => fp8(object, declared),
        Some("fbgemm_fp8") => {
            object.skip("activation_scale_ub");
            declared.activations = true;
            Some(BY_ROW)
        }
        Some("awq") => awq(object),
        Some("mxfp4") => Some(Stored::MXFP4),
        Some("compressed-tensors") => compressed_tensors(object, scales, declared),
        _ => object.refuse_all(
            "quant_method",
            "\"fp8\", \"fbgemm_fp8\", \"modelopt\", \"compressed-tensors\", \"awq\" or \"mxfp4\"",
        ),
    }
}

fn fp8(object: &mut Object, declared: &mut Declared) -> Option<Stored> {
    object.only("fmt", &["e4m3", "float8_e4m3fn"], "fp8 format");
    object.only("scale_fmt", &["float", "ue8m0"], "scales' format");
    object.only("activation_scheme", &["dynamic", "static"], "activations' scales");
    object.only("weight_per_tensor", &["false"], "leave `weight_block_size` out instead");
    object.only("expert_dtype", &["fp8"], "experts' format");
    object.skip("act_per_tensor");
    declared.activations = true;
    match object.get("weight_block_size") {
        None => Some(BY_TENSOR),
        Some(_) => blocks(object, "weight_block_size"),
    }
}

fn blocks<'a>(object: &mut Object<'a>, key: &'a str) -> Option<Stored> {
    match object.text(key).as_deref() {
        Some("[128,128]" | "[128.0,128.0]" | "128x128") => Some(Stored::BLOCK_FP8),
        _ => object.refuse(key, "[128, 128]"),
    }
}

fn model_optimizer(object: &mut Object, declared: &mut Declared) -> Option<Stored> {
    // Its groups only say again what the algorithm does.
    object.skip("config_groups producer quant_library");
    declared.activations = true;
    match object.text("quant_algo").as_deref() {
        Some("fp8") => Some(BY_TENSOR),
        Some("fp8_per_channel_per_token") => Some(BY_ROW),
        _ => object.refuse_all("quant_algo", "\"FP8\" or \"FP8_PER_CHANNEL_PER_TOKEN\""),
    }
}

fn awq(object: &mut Object) -> Option<Stored> {
    object.only("bits w_bit", &["4"], "bits of a weight");
    object.only("version format", &["gemm"], "order of nibbles");
    object.only("zero_point", &["true"], "zero points");
    object.only("desc_act", &["false"], "activation order");
    object.only("backend", &["autoawq", "auto"], "order of nibbles");
    object.skip("do_fuse fuse_max_seq_len modules_to_fuse exllama_config");
    // transformers also writes these, which only steered the calibration.
    object.skip("damp_percent act_group_aware sym true_sequential batch_size cache_block_outputs");
    let key = ["group_size", "q_group_size"].into_iter().find(|key| object.get(key).is_some());
    key.map_or(Some(128), |key| group(object, key)).map(Stored::awq)
}

fn group<'a>(object: &mut Object<'a>, key: &'a str) -> Option<u64> {
    match object.get(key).and_then(|size| size.as_i64()) {
        Some(-1) => Some(Scales::WHOLE),
        Some(size @ 1..=65_536) if size % i64::from(DIMENSION_MULTIPLE) == 0 => Some(size as u64),
        _ => object.refuse(key, &format!("a multiple of {DIMENSION_MULTIPLE}, or -1")),
    }
}

fn compressed_tensors(
    object: &mut Object,
    scales: Element,
    declared: &mut Declared,
) -> Option<Stored> {
    object.skip("version global_compression_ratio");
    object.only("quantization_status", &["compressed", "frozen"], "the weights are not packed");
    // A dense layout holds its zeros like any other weight.
    if object.get("sparsity_config").is_some_and(|it| it["format"] != "dense") {
        object.only("sparsity_config", &["{}"], "sparse weights");
    }
    object.only("transform_config", &["{}"], "rotated weights");
    declared.covers_all = true;
    let stored = object.within("config_groups", |groups| {
        let mut first = None;
        for key in groups.keys() {
            let own = groups.within(key, |group| config_group(group, scales, declared));
            if own.is_some() && first.get_or_insert(own) != &own {
                groups.refuse::<()>(key, "like the other groups (one format for a model)");
            }
        }
        if groups.keys().is_empty() { groups.refuse_all("group_0", "an object") } else { first? }
    });
    packing(object, stored)
}

/// Holds a `format` to what the weights' own keys said.
fn packing(object: &mut Object, stored: Option<Stored>) -> Option<Stored> {
    object.skip("format");
    let allowed: &[_] = match stored?.encoding.element == Element::I4 {
        true => &["pack-quantized"],
        false => &["float-quantized", "naive-quantized"],
    };
    object.only("format", allowed, "packing");
    stored
}

fn config_group(group: &mut Object, scales: Element, declared: &mut Declared) -> Option<Stored> {
    if group.names("targets") != ["Linear"] {
        group.refuse::<()>("targets", "[\"Linear\"]");
    }
    group.only("output_activations", &[], "quantised outputs");
    declared.activations |= group.get("input_activations").is_some();
    let stored = group.within("weights", |weights| {
        weights.skip("observer observer_kwargs zp_dtype block_structure group_size");
        weights.only("symmetric", &["true"], "zero points");
        weights.only("dynamic", &["false"], "weights' scales");
        // These two only order the calibration, and leave the columns in place.
        weights.only("actorder", &["false", "weight", "static"], "activation order");
        let floats = ["torch.bfloat16", "torch.float16", "torch.float32"];
        weights.only("scale_dtype", &floats, "scales' format");
        let is_wide = weights.text("scale_dtype").is_some_and(|dtype| dtype != floats[0]);
        let scales = if is_wide { Element::F32 } else { scales };
        let [kind, bits, strategy] = ["type", "num_bits", "strategy"].map(|key| weights.text(key));
        match (kind.as_deref(), bits.as_deref(), strategy.as_deref()) {
            (Some("int"), Some("4"), Some("group")) => {
                Some(Stored::int4(self::group(weights, "group_size")?, scales))
            }
            (Some("int"), Some("4"), Some("channel")) => Some(Stored::int4(Scales::WHOLE, scales)),
            (Some("int"), Some("4"), _) => weights.refuse("strategy", "\"group\" or \"channel\""),
            (Some("float"), Some("8"), Some("tensor")) => Some(BY_TENSOR),
            (Some("float"), Some("8"), Some("channel")) => Some(BY_ROW),
            (Some("float"), Some("8"), Some("block")) => blocks(weights, "block_structure"),
            (Some("float"), Some("8"), _) => {
                weights.refuse("strategy", "\"tensor\", \"channel\" or \"block\"")
            }
            (Some("int"), ..) => weights.refuse("num_bits", "4 for integers"),
            (Some("float"), ..) => {
                weights.refuse("num_bits", "8 for floats (NVFP4 is not supported)")
            }
            _ => weights.refuse("type", "\"int\" or \"float\""),
        }
    });
    packing(group, stored)
}
