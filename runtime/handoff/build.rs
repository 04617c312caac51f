fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/handoff.proto");
    let files = protox::compile(["handoff.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_transport(false).bytes(".").compile_fds(files)?)
}
