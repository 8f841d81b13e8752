//! The real Claude Code renews a made-up log-in that has expired, at a stand-in for its provider.

use serde_json::{Value, json};

use super::equipped_site;
use crate::clients::servers::{FOLDER, Fixture};
use crate::harness::{Running, Sink, certify};

const FILE: &str = ".claude/.credentials.json";
const HOSTS: [&str; 3] = ["api.anthropic.com", "console.anthropic.com", "platform.claude.com"];

#[test]
fn claude_codes_renewal_comes_back_and_its_failure_to_renew_does_not() {
    let scopes = ["user:inference", "user:profile"];
    let expired = json!({ "claudeAiOauth": { "accessToken": "fake-1", "refreshToken": "fake-old", "expiresAt": 1000, "scopes": scopes } });
    let granted = json!({ "access_token": "fake-2", "refresh_token": "fake-new", "expires_in": 28_800, "scope": scopes.join(" ") });
    for (status, answer, kept) in
        [(400, json!({ "error": "invalid_grant" }), "fake-old"), (200, granted, "fake-new")]
    {
        let site = equipped_site();
        site.write(FILE, &expired.to_string());
        let provider = Sink::answering(move |request| {
            if request.head.contains("/oauth/token") {
                (status, answer.to_string())
            } else {
                (400, "{}".into())
            }
        });
        certify(&site, FOLDER, &HOSTS);
        let front = Fixture::tls_front(&site, provider.port);
        let mut command = site.in_folder("project", &["run"]);
        command.args(HOSTS.map(|name| format!("--map-host={name}=127.0.0.1:{}", front.port)));
        command.arg("--ca-file").arg(site.at(FOLDER).join("root.pem"));
        let ran = Running::start(command.args(["--", "claude", "-p", "go"])).finish();

        assert!(!provider.received("/oauth/token").is_empty(), "{}{}", ran.stdout, ran.stderr);
        let login: Value = site.read(FILE).parse().unwrap();
        assert_eq!(login["claudeAiOauth"]["refreshToken"], kept, "{}", ran.stderr);
        assert_eq!(ran.stderr.contains("so yours is kept"), status == 400, "{}", ran.stderr);
    }
}
