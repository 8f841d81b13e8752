/// The decider's journal stores these as JSON, so their fields keep their names.
const STORED: [&str; 8] = [
    "CommandInput",
    "ConnectInput",
    "FileInput",
    "Floor",
    "HttpInput",
    "McpInput",
    "Outcome",
    "PythonInput",
];
const STORED_OF_AN_ASK: [&str; 6] =
    ["needs_no_permit", "intermediate", "no_outcome", "floor", "connection", "patience"];
const SERDE: &str = "#[derive(serde::Serialize, serde::Deserialize)]";
const OPTIONAL: &str = r#"#[serde(default, skip_serializing_if = "crate::is_default")]"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto/bulkhead.proto");
    let descriptors = protox::compile(["bulkhead.proto"], ["../proto"])?;
    let mut config = prost_build::Config::new();
    for name in STORED.map(|name| format!(".bulkhead.v1.{name}")) {
        config.message_attribute(&name, SERDE).field_attribute(&name, OPTIONAL);
    }
    for field in STORED_OF_AN_ASK {
        config.field_attribute(format!(".bulkhead.v1.Ask.{field}"), OPTIONAL);
    }
    config
        .type_attribute(".bulkhead.v1.Ask", SERDE)
        .enum_attribute(".bulkhead.v1.Ask.input", r#"#[serde(rename_all = "lowercase")]"#)
        .field_attribute(".bulkhead.v1.Ask.traceparent", "#[serde(skip)]")
        // These hold secrets, so they get no derived `Debug`.
        .skip_debug([".bulkhead.v1.EgressSetup"])
        .compile_fds(descriptors)?;
    Ok(())
}
