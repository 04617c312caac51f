//! The small Llama with a pool of one window, so that every page is recycled. `FIXTURE` ends in
//! `gpu` for the CUDA engine, or is `smollm2` for that model with such a pool.

fn main() -> std::process::ExitCode {
    #[cfg(feature = "gpu")]
    if std::env::var("FIXTURE").is_ok_and(|name| name.ends_with("gpu")) {
        let on_gpu = plimsoll::engine!("../fixtures/specs/gpu.plim", "llama_tight");
        return plimsoll::__private::main(on_gpu);
    }
    if std::env::var("FIXTURE").is_ok_and(|name| name == "smollm2") {
        let real = plimsoll::engine!("../fixtures/specs/cpu.plim", "smollm2_tight");
        return plimsoll::__private::main(real);
    }
    plimsoll::__private::main(plimsoll::engine!("../fixtures/specs/cpu.plim", "llama_tight"))
}
