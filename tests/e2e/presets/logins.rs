//! A log-in stays outside the box, and is renewed there. The files have the shapes that the real agents write.

use serde_json::{Value, json};

use super::test_box;
use crate::harness::{Mock, Output, Running, Sink, TestBox, binary, eventually, processes};

/// JWTs without their signatures. They name the account `account`, and expire in 2096 and in 1970.
const JWT: &str = "e30.eyJleHAiOjQwMDAwMDAwMDAsImh0dHBzOi8vYXBpLm9wZW5haS5jb20vYXV0aCI6eyJjaGF0Z3B0X2FjY291bnRfaWQiOiJhY2NvdW50In19.";
const OLD_JWT: &str = "e30.eyJleHAiOjEsImh0dHBzOi8vYXBpLm9wZW5haS5jb20vYXV0aCI6eyJjaGF0Z3B0X2FjY291bnRfaWQiOiJhY2NvdW50In19.";

pub const CLAUDE: Agent = Agent {
    name: "claude",
    file: ".claude/.credentials.json",
    token: "/claudeAiOauth/accessToken",
    model: "https://api.anthropic.com/v1/messages",
    other_route: "https://api.anthropic.com/api/oauth/claude_cli/create_api_key",
};
pub const CODEX: Agent = Agent {
    name: "codex",
    file: ".codex/auth.json",
    token: "/tokens/access_token",
    model: "https://chatgpt.com/backend-api/codex/responses",
    other_route: "https://chatgpt.com/backend-api/ps/mcp",
};
pub const PI: Agent =
    Agent { name: "pi", file: ".pi/agent/auth.json", token: "/anthropic/access", ..CLAUDE };
pub const PI_WITH_CHATGPT: Agent =
    Agent { name: "pi", file: PI.file, token: "/openai-codex/access", ..CODEX };
pub const OPENCODE: Agent = Agent {
    name: "opencode",
    file: ".local/share/opencode/auth.json",
    token: "/openai/access",
    ..CODEX
};
const AGENTS: [Agent; 5] = [CLAUDE, CODEX, PI, PI_WITH_CHATGPT, OPENCODE];

pub struct Agent {
    pub name: &'static str,
    pub file: &'static str,
    token: &'static str,
    model: &'static str,
    other_route: &'static str,
}

impl Agent {
    /// The log-in that the mock has given as its `number`th.
    pub fn login(&self, number: usize, is_expired: bool) -> Value {
        let (jwt, expires) =
            if is_expired { (OLD_JWT, 1000) } else { (JWT, 4_000_000_000_000_u64) };
        let prefix = if self.model == CODEX.model { jwt } else { "sk-ant-oat01-" };
        let [access, refresh] = [format!("{prefix}access-{number}"), format!("refresh-{number}")];
        match self.name {
            "claude" => json!({
                "claudeAiOauth": { "accessToken": access, "refreshToken": refresh, "expiresAt": expires, "scopes": ["user:inference"], "subscriptionType": "max" },
                "mcpOAuth": { "docs": { "accessToken": "access-to-docs" } },
            }),
            "codex" => json!({
                "auth_mode": "chatgpt",
                "OPENAI_API_KEY": null,
                "tokens": { "id_token": format!("{jwt}identity-{number}"), "access_token": access, "refresh_token": refresh, "account_id": "account" },
                "last_refresh": "2096-01-01T10:00:00.123456789Z",
            }),
            _ => {
                json!({ self.token.split('/').nth(1).unwrap(): { "type": "oauth", "access": access, "refresh": refresh, "expires": expires } })
            }
        }
    }

    pub fn store(&self, test_box: &TestBox, login: &Value) {
        test_box.write("new.json", &login.to_string());
        let folder = self.file.rsplit_once('/').unwrap().0;
        test_box.outside(&format!("cd; mkdir -p {folder}; mv new.json {}", self.file)).ok();
    }

    fn logged_in(&self, is_expired: bool) -> (TestBox, Mock) {
        let mut test_box = test_box();
        self.store(test_box.stand_in_for(self.name), &self.login(1, is_expired));
        let mock = Mock::with_logins(&mut test_box, &json!({ "steps": [] }));
        (test_box, mock)
    }

    /// A script that prints the status of a request with the box's token. Like an agent, it tries again after a 503.
    fn call(&self, url: &str) -> String {
        let token = format!("jq -r 'getpath(\"{}\"[1:] / \"/\")' ~/{}", self.token, self.file);
        format!(
            r#"curl -so ~/reply --retry 1 -w '%{{http_code}} ' -H "authorization: Bearer $({token})" -d '{{}}' {url}"#
        )
    }

    fn start(&self, test_box: &TestBox, flags: &[String], script: &str) -> Running {
        Running::start(
            test_box.in_folder("project", &["run"]).args(flags).args([self.name, script]),
        )
    }

    fn run(&self, test_box: &TestBox, mock: &Mock, script: &str) -> Output {
        self.start(test_box, &mock.flags(), script).finish()
    }
}

#[test]
fn the_box_has_a_stand_in_and_only_the_models_routes_get_the_renewed_token() {
    for agent in AGENTS {
        let (test_box, mock) = agent.logged_in(true);
        let calls = [agent.model, agent.other_route, "https://platform.claude.com/v1/oauth/token"]
            .map(|url| agent.call(url))
            .join(";");
        let search = format!(
            "(env; cat {:?}; grep -Rs -e access- -e refresh- -e identity- ~/) >&2; true",
            test_box.at(agent.file)
        );
        let output = agent.run(&test_box, &mock, &format!("{calls}; {search}"));
        let shown = output
            .never_shows("access-")
            .never_shows("refresh-")
            .never_shows("identity-")
            .never_shows("warning: the box");
        assert!(
            shown.ok().starts_with("200 403 "),
            "{}: {}{}",
            agent.name,
            output.stdout,
            output.stderr
        );
        assert_eq!((Mock::renewals(&test_box), Mock::requests(&test_box).len()), (vec![200], 2));
        let stored = test_box.read(agent.file);
        assert!(
            stored.contains("access-2") && stored.contains("refresh-2") && !stored.contains("-1\""),
            "{stored}"
        );
        assert_eq!(stored.contains("access-to-docs"), agent.name == "claude");

        // Allowing the host sends no token to its other routes.
        let flags = [
            mock.flags(),
            vec!["--allow-host=api.anthropic.com".into(), "--allow-host=chatgpt.com".into()],
        ]
        .concat();
        assert_eq!(
            agent.start(&test_box, &flags, &agent.call(agent.other_route)).finish().ok(),
            "404 "
        );
        assert!(!Mock::requests(&test_box)[2]["auth"].to_string().contains("access-"));
    }
}

#[test]
fn a_running_box_follows_the_hosts_renewal_a_voided_token_and_a_log_out() {
    let (test_box, mock) = CLAUDE.logged_in(false);
    let script = format!("while read -r; do {}; echo .; done", CLAUDE.call(CLAUDE.model));
    let mut running = CLAUDE.start(&test_box, &mock.flags(), &script);
    let mut call = || {
        running.send("\n");
        running.expect(".\n").trim_end_matches([' ', '.', '\n']).to_owned()
    };
    assert_eq!(call(), "200");
    test_box
        .outside(&format!("curl -fsd refresh_token=refresh-1 http://127.0.0.1:{}/token", mock.port))
        .ok();
    CLAUDE.store(&test_box, &CLAUDE.login(2, false));
    assert_eq!((call(), Mock::renewals(&test_box).len()), ("200".into(), 1));

    mock.expire(&test_box);
    assert_eq!((call(), Mock::renewals(&test_box)), ("200".into(), vec![200, 200]));
    // A server that refuses every token does not have it renewed again and again.
    mock.expire(&test_box);
    assert_eq!((call(), Mock::renewals(&test_box).len()), ("401".into(), 2));

    std::fs::remove_file(test_box.at(CLAUDE.file)).unwrap();
    assert_eq!(call(), "403");
    running.finish().says("log-in to claude is gone from the host");
    assert!(!test_box.has(CLAUDE.file));
}

#[test]
fn a_failed_renewal_leaves_the_file_as_it_was_and_says_what_to_do() {
    let (test_box, mock) = CODEX.logged_in(true);
    let spent = CODEX.login(7, true);
    CODEX.store(&test_box, &spent);
    let output =
        CODEX.run(&test_box, &mock, &[CODEX.call(CODEX.model), CODEX.call(CODEX.model)].join(";"));
    output
        .says("gave no new token (status 400")
        .says("Running `codex` outside the box")
        .never_shows("refresh-7");
    assert_eq!((output.ok(), Mock::renewals(&test_box)), ("403 403 ", vec![400]));
    assert_eq!(test_box.read(CODEX.file), spent.to_string());
    assert_eq!(test_box.outside("ls -A ~/.codex").ok(), "auth.json\nauth.json.lock\nauth.lock\n");
}

#[test]
fn a_renewal_waits_for_the_hosts_agent_and_keeps_a_linked_file_linked() {
    let (test_box, mock) = CLAUDE.logged_in(true);
    test_box.outside("cd ~/.claude; mv .credentials.json ../real.json; ln -s ../real.json .credentials.json; mkdir .oauth_refresh.lock").ok();
    let mut running =
        CLAUDE.start(&test_box, &mock.flags(), &format!("echo up; {}", CLAUDE.call(CLAUDE.model)));
    running.expect("up\n");
    let program = binary().with_file_name("bulkhead-credential");
    eventually("the renewal has begun", || {
        processes::find(running.pid(), &[program.to_str().unwrap()]).is_some()
    });
    test_box
        .outside(&format!("curl -fsd refresh_token=refresh-1 http://127.0.0.1:{}/token", mock.port))
        .ok();
    test_box
        .write("real.json", &CLAUDE.login(2, true).to_string())
        .outside("rmdir ~/.claude/.oauth_refresh.lock")
        .ok();
    assert!(running.finish().ok().ends_with("200 "));
    assert_eq!(Mock::renewals(&test_box), [200, 200]);
    assert!(test_box.read("real.json").contains("refresh-3"));
    assert_eq!(
        test_box.outside("stat -c %a ../real.json; ls -A ../.claude").ok(),
        "600\n.credentials.json\n"
    );
}

#[test]
fn a_renewal_is_stored_though_the_run_is_killed_meanwhile() {
    let (test_box, mock) = CLAUDE.logged_in(true);
    let go_on = test_box.at("go-on");
    let server = Sink::answering(move |_| {
        eventually("the run is killed", || go_on.exists());
        (200, json!({ "access_token": "access-2", "refresh_token": "refresh-2" }).to_string())
    });
    test_box.outside("cp -r ../mock ../servers").ok();
    let front = crate::clients::servers::Fixture::tls_front(&test_box, server.port);
    let mut flags = mock.flags();
    flags.retain(|flag| !flag.contains("platform"));
    flags.push(format!("--map-host=platform.claude.com=127.0.0.1:{}", front.port));
    let running = CLAUDE.start(&test_box, &flags, &CLAUDE.call(CLAUDE.model));
    eventually("the refresh token is spent", || !server.received("/oauth/token").is_empty());
    processes::signal(running.pid(), rustix::process::Signal::KILL);
    running.wait();
    test_box.write("go-on", "");
    eventually("the new one is stored", || test_box.read(CLAUDE.file).contains("refresh-2"));
}

#[test]
fn a_log_in_in_the_keychain_is_read_and_renewed_there() {
    let (mut test_box, mock) = CLAUDE.logged_in(true);
    let security = r#"#!/bin/bash
        case $* in
        'find-generic-password -w -s Claude Code-credentials -a tester') cat ~/keychain ;;
        -i) sed -n 's/^add-generic-password -U -s "Claude Code-credentials" -a "tester" -X //p' | tr a-f A-F | basenc -d --base16 >~/keychain ;;
        *) exit 44 ;;
        esac"#;
    test_box
        .set("USER", "tester")
        .write("bin/security", security)
        .outside(&format!("mv ~/{} ~/keychain", CLAUDE.file))
        .ok();
    assert_eq!(CLAUDE.run(&test_box, &mock, &CLAUDE.call(CLAUDE.model)).ok(), "200 ");
    assert!(test_box.read("keychain").contains("refresh-2") && !test_box.has(CLAUDE.file));
}

#[test]
fn a_copy_of_the_real_log_in_is_taken_out_of_the_box_and_the_boxs_own_entries_stay() {
    let (test_box, mock) = CLAUDE.logged_in(false);
    let plant = format!("echo '{}' >~/{}", CLAUDE.login(1, false), CLAUDE.file);
    let show = format!("cat ~/{}", CLAUDE.file);
    CLAUDE.run(&test_box, &mock, &plant).ok();
    assert!(
        CLAUDE
            .run(&test_box, &mock, &show)
            .never_shows("refresh-1")
            .ok()
            .contains("access-to-docs")
    );
    // As a version that lent the log-in left the folder.
    test_box.outside("find ~/.local/state -name copied -delete").ok();
    CLAUDE.run(&test_box, &mock, &show).never_shows("access-").ok();
}
