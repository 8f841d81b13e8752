//! The real Claude Code renews a made-up log-in that has expired, at a stand-in for its provider.

use serde_json::{Value, json};

use super::box_with_agents;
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
        let test_box = box_with_agents();
        test_box.write(FILE, &expired.to_string());
        let provider = Sink::answering(move |request| {
            if request.head.contains("/oauth/token") {
                (status, answer.to_string())
            } else {
                (400, "{}".into())
            }
        });
        certify(&test_box, FOLDER, &HOSTS);
        let front = Fixture::tls_front(&test_box, provider.port);
        let mut command = test_box.in_folder("project", &["run"]);
        command.args(HOSTS.map(|name| format!("--map-host={name}=127.0.0.1:{}", front.port)));
        command.arg("--ca-file").arg(test_box.at(FOLDER).join("root.pem"));
        let output = Running::start(command.args(["--", "claude", "-p", "go"])).finish();

        assert!(
            !provider.received("/oauth/token").is_empty(),
            "{}{}",
            output.stdout,
            output.stderr
        );
        let login: Value = test_box.read(FILE).parse().unwrap();
        assert_eq!(login["claudeAiOauth"]["refreshToken"], kept, "{}", output.stderr);
        assert_eq!(output.stderr.contains("so yours is kept"), status == 400, "{}", output.stderr);
    }
}
