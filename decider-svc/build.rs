//! Generates the gRPC servers of the public contract. The message types come from `bulkhead-proto`.

use std::error::Error;
use std::path::Path;

use tonic_prost_build::Builder;

const CONTRACT_FOLDER: &str = "../crates/proto";
const CONTRACT: &str = "bulkhead.proto";
/// The `Decider` service takes and gives these still encoded. `src/grpc/codec.rs` says why.
const ENCODED: [&str; 5] = ["FromCheckpoint", "Reply", "Request", "Telemetry", "ToCheckpoint"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={CONTRACT_FOLDER}/{CONTRACT}");
    let admin = tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".bulkhead.v1", "::bulkhead_bus::proto");
    let mut decider = admin.clone().codec_path("crate::grpc::codec::Encoded");
    for message in ENCODED {
        decider = decider.extern_path(format!(".bulkhead.v1.{message}"), "::bytes::Bytes");
    }
    generate("Admin", admin)?;
    generate("Decider", decider)
}

/// Writes one service to `<name>/bulkhead.v1.rs`. A builder has one codec, so each service needs
/// its own.
fn generate(name: &str, builder: Builder) -> Result<(), Box<dyn Error>> {
    let mut contract = protox::compile([CONTRACT], [CONTRACT_FOLDER])?;
    for file in &mut contract.file {
        file.service.retain(|service| service.name() == name);
        // Comments are found by position, so they would now land on the wrong service.
        file.source_code_info = None;
        // For a unary method, tonic itself answers an oversized or broken request with a status,
        // where the contract wants `Reply.refused` and a record in the log. A stream of requests
        // is the same on the wire, and leaves those failures to the method.
        for method in file.service.iter_mut().flat_map(|service| &mut service.method) {
            if method.name() == "Call" {
                method.client_streaming = Some(true);
            }
        }
    }
    let folder = Path::new(&std::env::var("OUT_DIR")?).join(name);
    std::fs::create_dir_all(&folder)?;
    Ok(builder.out_dir(folder).compile_fds(contract)?)
}
