//! Real clients in a box, against real servers that each test starts on loopback.

#[cfg(feature = "agents")]
mod agents;
mod aws;
mod curl;
mod events;
mod git;
mod grpc;
mod java;
mod object_keys;
mod proxy;
mod python;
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
/// It leads to a working server, so only the policy keeps a client from it.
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

/// A site whose servers have a certificate, and whose policy is that of [`permit`].
fn site() -> TestBox {
    let mut site = TestBox::new();
    certify(&site, servers::FOLDER, &[PERMITTED, &[DENIED]].concat());
    site.variables.push(("API_KEY".into(), KEY.into()));
    permit(&site, &[]);
    site
}

/// Permits the usual names but for their admin pages, and adds these rules.
fn permit(site: &TestBox, rules: &[&str]) {
    let hosts: String = PERMITTED.iter().map(|host| Mock::permit(host)).collect();
    site.also(&[&[&hosts, NO_ADMIN], rules].concat());
}

/// Maps names to loopback ports. `more` continues the `[network]` table, and may start others.
fn connect(site: &TestBox, hosts: &[(&str, u16)], more: &str) {
    let hosts: Vec<_> =
        hosts.iter().map(|(name, port)| format!("'{name}' = '127.0.0.1:{port}'")).collect();
    site.config(&format!(
        "{BASH_AGENT}[network]\nhosts = {{ {} }}\nca_files = ['{}/root.pem']\n{more}",
        hosts.join(", "),
        servers::FOLDER
    ));
}

/// A site with the HTTP/1.1 server behind the usual names.
fn web_site(more: &str) -> (TestBox, servers::Fixture) {
    let site = site();
    let web = servers::Fixture::web(&site);
    connect(&site, &["api.test", "other.test", DENIED].map(|name| (name, web.port)), more);
    (site, web)
}

/// What the command prints when the policy does not permit [`DENIED`].
fn denial(port: u16) -> String {
    format!("on '{DENIED}:{port}' [default-deny]")
}
