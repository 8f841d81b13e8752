//! Generates the Rust types of the messages.

/// Both files are in one package, so their types land in one module.
const FILES: [&str; 2] = ["bulkhead.proto", "private.proto"];

/// The decider's journal stores these as JSON, so their fields keep their names.
const STORED: &[&str] = &[
    "CommandInput",
    "ConnectInput",
    "FileInput",
    "Findings",
    "Floor",
    "GitFetchInput",
    "GitPushInput",
    "HttpInput",
    "McpInput",
    "Outcome",
    "PythonInput",
    "Score",
    "TokenEstimate",
];
const STORED_OF_AN_ASK: [&str; 9] = [
    "needs_no_permit",
    "intermediate",
    "no_outcome",
    "floor",
    "connection",
    "patience",
    "findings",
    "scores",
    "estimate",
];
const LEFT_OUT_OF_AN_ASK: [&str; 4] = ["traceparent", "inspects", "content", "estimates"];
/// These hold a credential, a key or an environment, so neither they nor the messages inside them derive `Debug`.
const SECRET: [&str; 9] = [
    "ApplyGrants",
    "Attach",
    "EgressSetup",
    "GitLogin",
    "Granted",
    "Portable",
    "Secret",
    "ShellSetup",
    "StartJob",
];
const SERDE: &str = "#[derive(serde::Serialize, serde::Deserialize)]";
const OPTIONAL: &str = r#"#[serde(default, skip_serializing_if = "crate::is_default")]"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    let descriptors = protox::compile(FILES, ["."])?;
    let mut config = prost_build::Config::new();
    for name in STORED.iter().map(|name| format!(".bulkhead.v1.{name}")) {
        config.message_attribute(&name, SERDE).field_attribute(&name, OPTIONAL);
    }
    for field in STORED_OF_AN_ASK {
        config.field_attribute(format!(".bulkhead.v1.Ask.{field}"), OPTIONAL);
    }
    for field in LEFT_OUT_OF_AN_ASK {
        config.field_attribute(format!(".bulkhead.v1.Ask.{field}"), "#[serde(skip)]");
    }
    config
        .type_attribute(".bulkhead.v1.Ask", SERDE)
        .enum_attribute(".bulkhead.v1.Ask.input", r#"#[serde(rename_all = "lowercase")]"#)
        .skip_debug(SECRET.map(|name| format!(".bulkhead.v1.{name}")))
        .compile_fds(descriptors)?;
    Ok(())
}
