/// The decider's journal stores these as JSON, so their fields keep their names.
const STORED: [&str; 11] = [
    "CommandInput",
    "ConnectInput",
    "FileInput",
    "Findings",
    "Floor",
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
    for field in LEFT_OUT_OF_AN_ASK {
        config.field_attribute(format!(".bulkhead.v1.Ask.{field}"), "#[serde(skip)]");
    }
    config
        .type_attribute(".bulkhead.v1.Ask", SERDE)
        .enum_attribute(".bulkhead.v1.Ask.input", r#"#[serde(rename_all = "lowercase")]"#)
        // These hold secrets, so they get no derived `Debug`.
        .skip_debug([".bulkhead.v1.EgressSetup"])
        .compile_fds(descriptors)?;
    Ok(())
}
