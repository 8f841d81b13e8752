use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::*;

use super::fixture::*;

fn permit_when(action: &str, condition: &str) -> String {
    let condition = condition.replace("input", "context.input");
    rule("permit", action, action, &format!("when {{ {condition} }}"))
}

fn lookup(path: &str) -> Ask {
    ask(Input::File(FileInput { folder: true, ..file_input(FileOperation::ReadMetadata, path) }))
}

fn mcp_call() -> Ask {
    let server = "docs".into();
    let method = "tools/call".into();
    let tool = Some("search".into());
    ask(Input::Mcp(McpInput { server, method, tool, ..McpInput::default() }))
}

#[test]
fn without_a_policy_everything_is_denied_by_its_resource() {
    let exec = ask(Input::Command(CommandInput { program_path: None, ..command_input(&["ls"]) }));
    let cases = [
        (read("~/a"), "~/a"),
        (exec, "ls"),
        (spawn(&["git"]), "/usr/bin/git"),
        (connect("::1", None), "[::1]:443"),
        (post("a.test", "/v1", 0), "a.test:443/v1"),
        (mcp_call(), "docs/search"),
    ];
    let fixture = Fixture::new("");
    for (ask, resource) in cases {
        let suffix = "[default-deny]: No permit policy matched this request.";
        let expected = format!("policy denied this operation on '{resource}' {suffix}");
        assert_eq!(fixture.ask(ask).denial, expected);
    }
}

#[test]
fn a_policy_sees_each_field_in_its_documented_spelling() {
    let policy = [
        permit_when(
            "fs:delete",
            r#"input.path == "~/é" && input.caller == "tool.git" && input.operation == Box::FsDeleteOperation::"remove_dir""#,
        ),
        permit_when(
            "net:connect",
            r#"input.port == 443 && input has ip && input.ip == "192.0.2.1""#,
        ),
        permit_when(
            "http:request",
            r#"input.method == "POST" && input.intercepted && input.body_bytes > 5"#,
        ),
        permit_when("mcp:call", r#"input has tool && input.tool == "search" && !(input has uri)"#),
        permit_when(
            "shell:spawn",
            r#"input.command == "aws s3 'a b' '' 'it'\\''s'" && input.arg_count == 4
            && input has arg2 && input.arg2 == "a b" && input.cwd == "/home/user/app"
            && input.program_path == "~/bin/aws"
            && input has credential_reads && input.credential_reads.contains("~/.aws")"#,
        ),
    ];
    let fixture = Fixture::new(&policy.concat());
    let aws = CommandInput {
        program_path: Some(format!("{HOME}/bin/aws")),
        credential_reads: vec![format!("{HOME}/.aws")],
        ..command_input(&["aws", "s3", "a b", "", "it's"])
    };
    let remove = || file(FileOperation::RemoveDir, "~/é");
    let pairs = [
        (Ask { caller: "tool.git".into(), ..remove() }, remove()),
        (connect("a.test", Some("::ffff:192.0.2.1")), connect("a.test", None)),
        (post("a.test", "/", u64::MAX), post("a.test", "/", 5)),
        (ask(Input::Command(aws)), spawn(&["aws"])),
        (mcp_call(), read("/a")),
    ];
    for (permitted, denied) in pairs {
        assert_eq!(fixture.ask(permitted).denial, "");
        assert_eq!(fixture.ask(denied).cause(), Cause::NoMatch);
    }
}

#[test]
fn a_rule_that_errors_denies() {
    let overflow = "when { context.input.body_bytes * 9223372036854775807 < 0 }";
    let fixture = Fixture::new(&(rule("forbid", "big", "http:request", overflow) + ALLOW_ALL));
    assert!(fixture.permits(post("a.test", "/", 1)));
    let verdict = fixture.ask(post("a.test", "/", 2));
    assert_eq!(verdict.cause(), Cause::InternalFault);
    assert!(verdict.denial.contains(r#"could not be evaluated. (rule @id("big") failed: "#));
}

#[test]
fn a_role_raises_only_its_own_actions_and_claims() {
    let fixture = Fixture::new(ALLOW_ALL);
    let own = [
        (Role::Files, read("/a")),
        (Role::Shell, spawn(&["git"])),
        (Role::Egress, connect("a.test", None)),
        (Role::Egress, post("a.test", "/", 0)),
        (Role::Mcp, mcp_call()),
    ];
    for role in [Role::Shell, Role::Files, Role::Egress, Role::Python, Role::Mcp] {
        for (owner, ask) in &own {
            let verdict = fixture.decide(role, vec![ask.clone()]).remove(0);
            assert_eq!(verdict.permits(), role == *owner);
            assert_eq!(verdict.denial.contains("[enforcement:role]"), role != *owner);
            let claim =
                Ask { id: format!("claim-{}", ask.id), needs_no_permit: true, ..ask.clone() };
            let permitted = fixture.decide(role, vec![claim])[0].permits();
            assert_eq!(permitted, role == *owner && [Role::Shell, Role::Egress].contains(&role));
        }
    }
}

#[test]
fn a_malformed_field_denies_and_is_named() {
    let command = |change: fn(&mut CommandInput)| {
        let mut command = command_input(&["git", "push"]);
        change(&mut command);
        ask(Input::Command(command))
    };
    let port = ask(Input::Connect(ConnectInput { host: "a.test".into(), port: 65536, ip: None }));
    let paths = ["a", "", "/a/../b", "/a/", "//a", "/a/.", "/a\0"].map(|path| (read(path), "path"));
    let hosts = ["", "A.test", "a.test.", "a b", "a/b"].map(|host| (connect(host, None), "host"));
    let callers = ["", "root", "tool.", "agent.x"];
    let callers = callers.map(|caller| (Ask { caller: caller.into(), ..read("/a") }, "caller"));
    let others = [
        (port, "port"),
        (connect("a.test", Some("0x7f.1")), "ip"),
        (post("a.test", "v1", 0), "path"),
        (post("a.test", "/v1?key=1", 0), "path"),
        (command(|command| command.program.clear()), "program"),
        (command(|command| command.cwd = "app".into()), "cwd"),
        (command(|command| command.program_path = Some("git".into())), "program_path"),
        (command(|command| command.expanded_args = vec![1]), "expanded_args"),
        (command(|command| command.credential_reads = vec!["~/.aws".into()]), "credential_reads"),
        (Ask { floor: Some(Floor::default()), ..read("/a") }, "floor"),
    ];
    let fixture = Fixture::new(ALLOW_ALL);
    for (ask, field) in paths.into_iter().chain(hosts).chain(callers).chain(others) {
        let verdict = fixture.ask(ask.clone());
        assert!(verdict.denial.ends_with(&format!("(its {field} is not valid)")), "{ask:?}");
        assert!(!verdict.permits());
    }
    let unnamed = [Ask { id: String::new(), ..read("/a") }, Ask { input: None, ..read("/a") }];
    for ask in unnamed.into_iter().chain([file(FileOperation::Unspecified, "/a")]) {
        let reply = fixture.send(Role::Files, request::Body::Decide(Decide { asks: vec![ask] }));
        assert!(matches!(reply.recv().unwrap(), reply::Body::Refused(_)));
    }
}

#[test]
fn steps_stop_at_the_first_denial_which_is_always_logged() {
    let fixture = Fixture::new(&permit_when("fs:read", r#"input.path != "/secret""#));
    let step = |path| Ask { intermediate: true, ..read(path) };
    let verdicts = fixture.decide(Role::Files, vec![step("/a"), step("/secret"), read("/b")]);
    assert_eq!(verdicts.iter().map(Verdict::permits).collect::<Vec<_>>(), [true, false]);
    assert_eq!(fixture.decide(Role::Files, vec![step("/a"), read("/b")]).len(), 2);
    let logged: Vec<_> = fixture.logged().into_iter().map(|decision| decision.resource).collect();
    assert_eq!(logged, ["/secret", "/b"]);
}

#[test]
fn a_floor_beats_a_permit_and_yields_to_a_denial() {
    let fixture = Fixture::new(&permit_when("fs:read", r#"input.path == "/a""#));
    assert_eq!(
        fixture.ask(Ask { floor: floor(false), ..read("/a") }).denial,
        "policy denied this operation on '/a' [enforcement:reach-floor]: '/a' is private."
    );
    assert_eq!(fixture.ask(Ask { floor: floor(false), ..read("/b") }).cause(), Cause::NoMatch);
    assert_eq!(fixture.ask(Ask { floor: floor(true), ..read("/b") }).cause(), Cause::Enforcement);
    assert_eq!(fixture.ask(Ask { floor: floor(false), ..lookup("/") }).cause(), Cause::Enforcement);
}

#[test]
fn an_exempt_request_needs_no_permit_and_a_forbid_still_stops_it() {
    let policy = rule("forbid", "rm", "shell:spawn", r#"when { context.input.program == "rm" }"#)
        + rule("forbid", "keep", "fs:move", r#"when { context.input.path == "/keep" }"#).as_str();
    let fixture = Fixture::new(&policy);
    let child = |program| Ask { needs_no_permit: true, ..spawn(&[program]) };
    let fresh = |operation, path| {
        ask(Input::File(FileInput { fresh: true, ..file_input(operation, path) }))
    };
    let cases = [
        (child("cc"), Cause::Exempt),
        (child("rm"), Cause::Forbidden),
        (fresh(FileOperation::Rename, "/a"), Cause::Exempt),
        (fresh(FileOperation::Rename, "/keep"), Cause::Forbidden),
        (fresh(FileOperation::WriteContent, "/a"), Cause::NoMatch),
        (file(FileOperation::Rename, "/a"), Cause::NoMatch),
    ];
    for (ask, cause) in cases {
        assert_eq!(fixture.ask(ask).cause(), cause);
    }
    assert_eq!(fixture.logged()[0].rule, "<no-permit-needed>");
}

#[test]
fn only_folders_on_the_way_to_a_permitted_path_are_looked_up_without_a_permit() {
    let policy = [
        permit_when(
            "fs:write",
            r#"input.path like "~/app/src/*" && !(input.path like "~/app/src/gen/*")"#,
        ),
        permit_when("fs:delete", r#"["/srv/data/a.txt"].contains(input.path)"#),
        permit_when("http:request", r#"input.path like "/v1/*""#),
        rule("forbid", "hide", "fs:read", r#"when { context.input.path == "~/app/src/hidden" }"#),
    ];
    let fixture = Fixture::new(&policy.concat());
    for path in ["/", "/home", "~", "~/app", "~/app/src", "~/app/src/deep", "/srv/data"] {
        assert_eq!(fixture.ask(lookup(path)).cause(), Cause::Exempt, "{path}");
    }
    let elsewhere =
        ["~/ap", "~/app/docs", "~/app/src/gen", "/home/other", "/srv/data/a.txt", "/v1"];
    for path in elsewhere {
        assert_eq!(fixture.ask(lookup(path)).cause(), Cause::NoMatch, "{path}");
    }
    assert_eq!(fixture.ask(lookup("~/app/src/hidden")).cause(), Cause::Forbidden);
    assert!(!fixture.permits(file(FileOperation::ReadMetadata, "~/app")));
    let listing = FileInput { folder: true, ..file_input(FileOperation::Enumerate, "~/app") };
    assert!(!fixture.permits(ask(Input::File(listing))));
    assert_eq!(fixture.logged().len(), elsewhere.len() + 3);
}

#[test]
fn a_folder_with_a_permitted_path_below_it_can_always_be_looked_up() {
    let mut random = fastrand::Rng::with_seed(1);
    let paths = ["~/a/a", "~/a/b", "~/b/a", "~/b/b/a", "/a/b", "/b/a/b"];
    let mut checked = 0;
    for _ in 0..15 {
        let mut test = || {
            let patterns = ["~/a/*", "~/*/a", "*b", "/a/b", "~/b*", "/b/a/*", "~/a/b"];
            let negation = ["", "", "!"][random.usize(..3)];
            format!("{negation}(input.path like {:?})", patterns[random.usize(..patterns.len())])
        };
        let condition = format!("if {} then {} else {} && {}", test(), test(), test(), test());
        let fixture = Fixture::new(&permit_when("fs:write", &condition));
        for path in paths.into_iter().filter(|path| fixture.permits(write(path))) {
            for folder in std::path::Path::new(&path.replace('~', HOME)).ancestors().skip(1) {
                assert!(
                    fixture.permits(lookup(folder.to_str().unwrap())),
                    "{folder:?}: {condition}"
                );
                checked += 1;
            }
        }
    }
    assert!(checked > 50);
}

#[test]
fn a_hard_deny_is_no_role_violation_whatever_its_gate_is_called() {
    let fixture = Fixture::new(ALLOW_ALL);
    let mut floor = floor(true).unwrap();
    floor.gate = "role".into();
    assert!(!fixture.permits(Ask { floor: Some(floor), ..read("~/a") }));
    assert_eq!(fixture.log.violation_count(Role::Files), 0);
}
