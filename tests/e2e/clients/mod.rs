//! Real clients in a box, against real servers that each test starts on loopback.

#[cfg(feature = "agents")]
mod agents;
mod aws;
mod curl;
mod events;
pub mod git;
mod grpc;
mod java;
mod leniency;
mod object_keys;
pub mod proxy;
mod python;
mod secret_sources;
mod secrets;
pub mod servers;
mod tokens;
mod websocket;

use crate::harness::{BASH_AGENT, KEY, Mock, TestBox, certify};

const S3: &str = "bucket.s3.us-east-1.amazonaws.com";
const BEDROCK: &str = "bedrock-runtime.us-west-2.amazonaws.com";
const LAMBDA: &str = "lambda.eu-west-1.amazonaws.com";

/// The policy permits these.
const PERMITTED: &[&str] =
    &["api.test", "git.test", "other.test", "plain.test", BEDROCK, LAMBDA, S3];
/// This name leads to a working server, so only the policy keeps a client from it.
const DENIED: &str = "denied.test";

const NO_ADMIN: &str = r#"@id("no_admin") @description("Not the admin pages.")
    forbid (principal, action == Box::Action::"http:request", resource)
    when { context.input.path like "/admin*" || context.input.path like "*/Admin" };"#;
const NO_ADMIN_TEXT: &str = "[policy: no_admin]: Not the admin pages.";

/// Binds [`KEY`] to `api.test`.
const CREDENTIAL: &str = "[egress.api]\ndestinations = ['api.test']\n\
    secret.ref = 'env://API_KEY'\nsecret.header = 'x-api-key'\n";

/// Makes the rest of a script a client that knows of no proxy.
const NO_PROXY: &str = "unset HTTP_PROXY HTTPS_PROXY http_proxy https_proxy NODE_USE_ENV_PROXY;";

/// Makes a box whose servers have a certificate, and whose policy is that of [`permit`].
fn test_box() -> TestBox {
    let mut test_box = TestBox::new();
    certify(&test_box, servers::FOLDER, &[PERMITTED, &[DENIED]].concat());
    test_box.variables.push(("API_KEY".into(), KEY.into()));
    permit(&test_box, &[]);
    test_box
}

/// Permits the usual names but for their admin pages, and adds these rules.
fn permit(test_box: &TestBox, rules: &[&str]) {
    let hosts: String = PERMITTED.iter().map(|host| Mock::permit(host)).collect();
    test_box.also(&[&[&hosts, NO_ADMIN], rules].concat());
}

/// Maps names to loopback ports. `more` continues the `[network]` table, and may start others.
fn connect(test_box: &TestBox, hosts: &[(&str, u16)], more: &str) {
    let hosts: Vec<_> =
        hosts.iter().map(|(name, port)| format!("'{name}' = '127.0.0.1:{port}'")).collect();
    test_box.config(&format!(
        "{BASH_AGENT}[network]\nhosts = {{ {} }}\nca_files = ['{}/root.pem']\n{more}",
        hosts.join(", "),
        servers::FOLDER
    ));
}

/// Makes a box with the HTTP/1.1 server behind the usual names.
fn web_box(more: &str) -> (TestBox, servers::Fixture) {
    let test_box = test_box();
    let web = servers::Fixture::web(&test_box);
    connect(&test_box, &["api.test", "other.test", DENIED].map(|name| (name, web.port)), more);
    (test_box, web)
}

/// What the command prints when the policy does not permit [`DENIED`].
fn denial(port: u16) -> String {
    format!("on '{DENIED}:{port}' [default-deny]")
}
