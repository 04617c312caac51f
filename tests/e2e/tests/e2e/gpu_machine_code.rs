//! What NVIDIA's assembler makes of the kernels at real models' shapes. It needs no GPU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use plimsoll_codegen::graph::fused;
use plimsoll_dsl::plan::Processor;

use crate::harness::tests_path;

fn disassembler() -> PathBuf {
    let pythons = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("../venv/lib")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    let mut candidates =
        pythons.map(|python| python.path().join("site-packages/nvidia/cu13/bin/nvdisasm"));
    candidates
        .find(|path| path.is_file())
        .expect("nvdisasm is missing: tests/run installs it into target/venv")
}

/// A cubin's opcodes with their modifiers. Listings are kept, because nvdisasm is slow to start.
fn opcodes(cubin: &[u8]) -> Vec<String> {
    let mut hasher = DefaultHasher::new();
    cubin.hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let kept = folder.join(format!("{:016x}.sass", hasher.finish()));
    if !kept.is_file() {
        let file = tempfile::NamedTempFile::new_in(folder).unwrap();
        std::fs::write(&file, cubin).unwrap();
        let output = Command::new(disassembler())
            .args(["--print-code", "--no-dataflow"])
            .arg(file.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        std::fs::write(&file, output.stdout).unwrap();
        file.persist(&kept).unwrap();
    }
    // An instruction is listed as `/*0a30*/ @!P0 LDG.E.128 R4, [R2.64] ;`.
    let opcode = |line: &str| {
        let mut words = line.trim().strip_prefix("/*")?.split_once("*/")?.1.split_whitespace();
        words.find(|word| !word.starts_with('@')).map(|word| word.trim_end_matches(';').to_owned())
    };
    std::fs::read_to_string(kept).unwrap().lines().filter_map(opcode).collect()
}

/// The accesses to global memory that are listed before `griddepcontrol.wait`, if there is one. The
/// simulator sees only the PTX's order, which the assembler changes.
fn early_accesses(opcodes: &[String]) -> Option<Vec<&String>> {
    let wait = opcodes.iter().position(|op| op == "ACQBULK")?;
    let global = ["LD", "LDG", "LDGSTS", "ST", "STG", "ATOM", "ATOMG", "RED", "REDG"];
    let is_global = |op: &&String| global.iter().any(|&name| op.split('.').next() == Some(name));
    Some(opcodes[..wait].iter().filter(is_global).collect())
}

/// Checks every GPU worker of a spec under `models/`, as compiled for each of `architectures`.
fn check(spec: &str, architectures: &[u32]) {
    let plans = plimsoll_codegen::load(&tests_path("../models").join(spec))
        .unwrap_or_else(|errors| panic!("{errors}"));
    let (mut faults, mut with_tensor_cores) = (Vec::new(), 0);
    for (plan, worker) in
        plans.iter().flat_map(|plan| plan.workers.iter().map(move |worker| (plan, worker)))
    {
        for &arch in architectures.iter().filter(|_| worker.target.processor != Processor::Cpu) {
            let mut target = worker.target.clone();
            target.processor = Processor::Cuda { arch };
            let compiled =
                plimsoll_codegen::cuda::compile(&fused(&plan.model, &target), &target).unwrap();
            for (kernel, cubin) in compiled.program.kernels.iter().zip(&compiled.cubins) {
                let opcodes = opcodes(cubin);
                let has = |start: &str, part: &str| {
                    opcodes.iter().any(|op| op.starts_with(start) && op.contains(part))
                };
                let mut require =
                    |holds: bool, fault: &str| {
                        faults.extend((!holds).then(|| {
                            format!("{} on sm_{arch}: {} {fault}", plan.name, kernel.name)
                        }));
                    };
                require(has("EXIT", ""), "could not be read");
                require(!has("STL", "") && !has("LDL", ""), "spills to local memory");
                require(
                    !["RED", "ATOM"].iter().any(|atomic| has(atomic, ".F")),
                    "has a floating-point atomic",
                );
                if kernel.name.starts_with("matmul") || kernel.name.starts_with("attention_prefill")
                {
                    with_tensor_cores += 1;
                    require(has("HMMA", ".BF16"), "has no tensor-core instruction");
                    require(has("LDG", ".128"), "has no 16-byte load");
                }
                // The kernels that move pages are launched without overlap.
                let movers = ["scrub_pages", "discard_rows", "transfer_pages"];
                if arch >= 90 && !movers.contains(&&*kernel.name) {
                    let early = early_accesses(&opcodes);
                    require(early.is_some(), "does not wait for earlier kernels");
                    // Weights have `.NA` and fp8's scales `.CONSTANT`. Which expert's weights to
                    // load is known only after the wait.
                    let early = early.unwrap_or_default();
                    let streams =
                        kernel.name.contains("_stream") && !kernel.name.contains("_experts_");
                    let is_weight = |op: &&String| op.starts_with("LDG.E.NA.128");
                    let is_scale = |op: &&String| *op == "LDG.E.64.CONSTANT";
                    require(
                        early.iter().all(|op| streams && (is_weight(op) || is_scale(op))),
                        "touches more than weights before it waits",
                    );
                    require(
                        !streams || early.iter().any(is_weight),
                        "loads no weights while the kernel before it runs",
                    );
                }
            }
        }
    }
    assert!(
        with_tensor_cores >= 5 * architectures.len(),
        "only {with_tensor_cores} matmuls were found"
    );
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn smollm2_uses_tensor_cores_and_wide_loads_and_never_spills() {
    check("smollm2/deployment.plim", &[80, 90]);
}

#[test]
fn llama_1b_and_8b_use_tensor_cores_and_wide_loads_and_never_spill() {
    check("llama/deployment.plim", &[80, 90]);
}

#[test]
fn glm_5_3_uses_tensor_cores_and_wide_loads_and_never_spills() {
    check("glm-5-3/deployment.plim", &[90]);
}

#[test]
fn the_large_models_use_tensor_cores_and_wide_loads_and_never_spill() {
    for name in ["gpt_oss_120b", "qwen3_5_35b", "gemma3_27b", "gemma4_26b", "deepseek_v3_2"] {
        check(&format!("../tests/fixtures/specs/large/{name}.plim"), &[90]);
    }
}
