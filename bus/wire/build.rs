fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto/bulkhead.proto");
    let descriptors = protox::compile(["bulkhead.proto"], ["../proto"])?;
    prost_build::Config::new()
        // These hold secrets, so they get no derived `Debug`.
        .skip_debug([".bulkhead.v1.EgressSetup"])
        .compile_fds(descriptors)?;
    Ok(())
}
