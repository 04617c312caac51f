//! The part that each tensor plays, and its name in a checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

macro_rules! tensors {
    ($($role:ident $key:literal $quantised:literal $name:literal;)*) => {
        /// A tensor's part in a model.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Tensor { $($role),* }

        impl Tensor {
            pub const ALL: &[Tensor] = &[$(Tensor::$role),*];

            /// The key that overrides this tensor's name in a spec.
            pub fn key(self) -> &'static str {
                match self { $(Tensor::$role => $key),* }
            }

            /// Whether it is a matrix that a quantised checkpoint usually holds quantised.
            pub fn is_quantised(self) -> bool {
                match self { $(Tensor::$role => $quantised),* }
            }

            /// The name that transformers gives it, without the ending.
            pub fn default_name(self) -> &'static str {
                match self { $(Tensor::$role => $name),* }
            }
        }
    };
}

tensors! {
    Embedding "embedding" false "model.embed_tokens";
    FinalNorm "final_norm" false "model.norm";
    Head "head" false "lm_head";
    AttentionNorm "attention_norm" false "model.layers.{layer}.input_layernorm";
    Query "query" true "model.layers.{layer}.self_attn.q_proj";
    Key "key" true "model.layers.{layer}.self_attn.k_proj";
    Value "value" true "model.layers.{layer}.self_attn.v_proj";
    Output "output" true "model.layers.{layer}.self_attn.o_proj";
    QueryNorm "query_norm" false "model.layers.{layer}.self_attn.q_norm";
    KeyNorm "key_norm" false "model.layers.{layer}.self_attn.k_norm";
    QueryDown "query_down" true "model.layers.{layer}.self_attn.q_a_proj";
    QueryLatentNorm "query_latent_norm" false "model.layers.{layer}.self_attn.q_a_layernorm";
    QueryUp "query_up" true "model.layers.{layer}.self_attn.q_b_proj";
    KvDown "kv_down" true "model.layers.{layer}.self_attn.kv_a_proj_with_mqa";
    KvLatentNorm "kv_latent_norm" false "model.layers.{layer}.self_attn.kv_a_layernorm";
    KvUp "kv_up" true "model.layers.{layer}.self_attn.kv_b_proj";
    IndexQuery "index_query" true "model.layers.{layer}.self_attn.indexer.wq_b";
    IndexKey "index_key" true "model.layers.{layer}.self_attn.indexer.wk";
    IndexKeyNorm "index_key_norm" false "model.layers.{layer}.self_attn.indexer.k_norm";
    IndexWeights "index_weights" false "model.layers.{layer}.self_attn.indexer.weights_proj";
    FfnNorm "ffn_norm" false "model.layers.{layer}.post_attention_layernorm";
    Gate "gate" true "model.layers.{layer}.mlp.gate_proj";
    Up "up" true "model.layers.{layer}.mlp.up_proj";
    Down "down" true "model.layers.{layer}.mlp.down_proj";
    Router "router" false "model.layers.{layer}.mlp.gate";
    ExpertGate "expert_gate" true "model.layers.{layer}.mlp.experts.{expert}.gate_proj";
    ExpertUp "expert_up" true "model.layers.{layer}.mlp.experts.{expert}.up_proj";
    ExpertDown "expert_down" true "model.layers.{layer}.mlp.experts.{expert}.down_proj";
    SharedGate "shared_gate" true "model.layers.{layer}.mlp.shared_experts.gate_proj";
    SharedUp "shared_up" true "model.layers.{layer}.mlp.shared_experts.up_proj";
    SharedDown "shared_down" true "model.layers.{layer}.mlp.shared_experts.down_proj";
    AttentionOutputNorm "attention_output_norm" false "model.layers.{layer}.post_attention_layernorm";
    FfnOutputNorm "ffn_output_norm" false "model.layers.{layer}.post_feedforward_layernorm";
    StoredScale "stored_scale" false "model.layers.{layer}.layer_scalar";
    QueryKeyValue "query_key_value" true "model.layers.{layer}.self_attn.qkv_proj";
    Sinks "sinks" false "model.layers.{layer}.self_attn.sinks";
    DeltaInput "delta_input" true "model.layers.{layer}.linear_attn.in_proj_qkv";
    DeltaGate "delta_gate" true "model.layers.{layer}.linear_attn.in_proj_z";
    DeltaStep "delta_step" false "model.layers.{layer}.linear_attn.in_proj_a";
    DeltaStrength "delta_strength" false "model.layers.{layer}.linear_attn.in_proj_b";
    DeltaConvolution "delta_convolution" false "model.layers.{layer}.linear_attn.conv1d";
    DeltaRate "delta_rate" false "model.layers.{layer}.linear_attn.A_log";
    DeltaStepBias "delta_step_bias" false "model.layers.{layer}.linear_attn.dt_bias";
    DeltaNorm "delta_norm" false "model.layers.{layer}.linear_attn.norm";
    DeltaOutput "delta_output" true "model.layers.{layer}.linear_attn.out_proj";
    GateUp "gate_up" true "model.layers.{layer}.mlp.gate_up_proj";
    StackedGateUp "stacked_gate_up" true "model.layers.{layer}.mlp.experts.gate_up_proj";
    StackedDown "stacked_down" true "model.layers.{layer}.mlp.experts.down_proj";
    SharedWeight "shared_weight" false "model.layers.{layer}.mlp.shared_expert_gate";
    RouterNorm "router_norm" false "model.layers.{layer}.router.scale";
    ExpertScales "expert_scales" false "model.layers.{layer}.router.per_expert_scale";
    ExpertsNorm "experts_norm" false "model.layers.{layer}.pre_feedforward_layernorm_2";
    ExpertsOutputNorm "experts_output_norm" false "model.layers.{layer}.post_feedforward_layernorm_2";
    SharedOutputNorm "shared_output_norm" false "model.layers.{layer}.post_feedforward_layernorm_1";
}

/// How a checkpoint's names and layout differ from the defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorNames {
    pub own: BTreeMap<Tensor, String>,
    /// Replaces the `model` that starts a default name.
    pub under: Option<String>,
    /// Stacked matrices are `[expert, input, output]`.
    pub stacks_transposed: bool,
    /// A stack's gates and ups alternate.
    pub stacks_interleaved: bool,
}

impl TensorNames {
    /// The name to which `.weight`, `.bias` or another ending is added. `{layer}` and `{expert}`
    /// stand for numbers.
    pub fn stem(&self, tensor: Tensor) -> String {
        let usual = tensor.default_name();
        match (self.own.get(&tensor), &self.under, usual.strip_prefix("model.")) {
            (Some(own), ..) => own.clone(),
            (None, Some(under), Some(rest)) => format!("{under}.{rest}"),
            (None, ..) => usual.into(),
        }
    }

    /// A fused or stacked tensor is read, in the place of its parts, only if a spec names it.
    pub fn has(&self, tensor: Tensor) -> bool {
        self.own.contains_key(&tensor)
    }
}
