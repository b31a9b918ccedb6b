//! Generates the API from `proto/` without a system protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PROTOS: &[&str] = &[
    "offramp/common/v1/errors.proto",
    "offramp/drain/v1/drain.proto",
    "offramp/infra_teardown/v1/infra_teardown.proto",
    "offramp/node_deletion/v1/node_deletion.proto",
    "offramp/scale_planner/v1/scale_planner.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto/offramp");
    let descriptors = protox::compile(PROTOS, ["proto"])?;
    let encoded = descriptors.encode_to_vec();
    fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"),
        &encoded,
    )?;

    // With default stubs, somebody's own implementation of a service still compiles when it gains an RPC.
    tonic_prost_build::configure()
        .generate_default_stubs(true)
        .compile_well_known_types(true)
        .extern_path(".google.protobuf", "::pbjson_types")
        .btree_map(".")
        .compile_fds(descriptors)?;
    // In JSON a false value or an empty list is written out, so that a filter such as jq's can test for it.
    pbjson_build::Builder::new()
        .emit_fields()
        .register_descriptors(&encoded)?
        .btree_map(["."])
        .build(&[".offramp"])?;
    Ok(())
}
