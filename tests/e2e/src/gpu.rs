//! The command line of the GPU deployment that `FIXTURE` names.

fn main() -> std::process::ExitCode {
    plimsoll_fixtures::main(&plimsoll_fixtures::deployments!("../fixtures/specs/gpu.plim":
        "llama" "llama_f32" "llama_tight" "llama_split"
        "mistral" "mistral_f32"
        "ministral" "ministral_f32" "ministral_tight" "ministral_split"
        "qwen2" "qwen2_f32"
        "qwen2_yarn" "qwen2_yarn_f32"
        "qwen3" "qwen3_f32"
        "qwen3_moe" "qwen3_moe_f32"
        "glm_moe_dsa" "glm_moe_dsa_f32" "glm_moe_dsa_pipeline"
        "glm_fp8" "glm_fp8_f32"
        "smollm2"
    ))
}
