//! What `bulkhead profile --os macos` prints, read by a model of Seatbelt.

mod sbpl;

use std::collections::BTreeMap;
use std::path::Path;

use crate::harness::{Running, TestBox, binary};
use sbpl::Profile;
use sbpl::Target::{File, Folder, Link, Local, Name, Remote};

const RUNTIME_DIR: &str = "/private/tmp/bulkhead-RUN";
const AWKWARD: &str = r#"a "b") (allow default) ; \ é\"#;

struct Profiles(BTreeMap<String, Profile>);

impl Profiles {
    fn of(printed: &str) -> Self {
        let one = |text: &str| {
            text.split_once('\n').map(|(name, rest)| (name.into(), Profile::parse(rest))).unwrap()
        };
        Self(format!("\n{printed}").split("\n;;; ").skip(1).map(one).collect())
    }

    /// Returns the sorted names of the sandboxes that allow this operation.
    fn who(&self, operation: &str, target: sbpl::Target<'_>) -> String {
        let allowed = self.0.iter().filter(|(_, profile)| profile.allows(operation, target));
        allowed.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn assert_files(&self, top: &Path, cases: &[(&str, &str, &str)]) {
        for (operation, path, expected) in cases {
            assert_eq!(self.who(operation, File(&top.join(path))), *expected, "{operation} {path}");
        }
    }
}

fn whole_box() -> (TestBox, Profiles) {
    let mut test_box = TestBox::portable();
    for file in ["notes/a", "out/a", "names/a", "kit/tool", "repo/a", ".ssh/id_rsa", ".aws/config"]
    {
        test_box.write(file, "#!/bin/sh\n");
    }
    test_box
        .write(&format!("{AWKWARD}/secret"), "")
        .write("server", "#!/bin/sh\n")
        .write("git", "#!/bin/sh\n");
    test_box.variables.push(("TOKEN".into(), "fake".into()));
    test_box.config(&format!(
        "[agent]\ncommand = ['bash']\nworkspace = 'project'\n[agent.filesystem]\n\
         read = ['notes', '{AWKWARD}']\nwrite = ['out', '{AWKWARD}']\nlist = ['names']\nexec = ['kit']\n\
         deny = ['{AWKWARD}/secret', '{AWKWARD}/new/.env']\n\
         [tool.git]\ncommand = ['./git']\nfilesystem = {{ read = ['repo', '.aws'], write = ['repo'] }}\n\
         [mcp.notes]\ntype = 'stdio'\ncommand = ['./server']\nnetwork.contain_egress = false\n\
         [egress.forge]\ndestinations = ['forge.test']\nsecret = {{ ref = 'env://TOKEN', holders = ['tool.git'] }}\n\
         [telemetry.file]\nkind = 'file'\ndestination = 'traces.jsonl'\n\
         [network]\npublish = [5173]\n"
    ));
    let profiles = Profiles::of(test_box.bulkhead("profile", &["--os", "macos"]).ok());
    (test_box, profiles)
}

#[test]
fn each_sandbox_has_its_own_files_and_no_others() {
    let (test_box, profiles) = whole_box();
    assert_eq!(profiles.0.len(), 13);
    let agents = "agent programs python shell";
    profiles.assert_files(
        &test_box.home,
        &[
            ("file-read-data", "project/.env", "service.files"),
            ("file-write-create", "project/new", "service.files"),
            ("file-read-data", "notes/a", agents),
            ("file-write-data", "notes/a", ""),
            ("file-write-data", "out/a", agents),
            ("file-read-data", "out/a", ""),
            ("file-read-data", "names/a", ""),
            ("file-write-data", "repo/a", "tool.git"),
            ("file-write-setugid", "repo/a", ""),
            ("file-write-acl", "repo/a", ""),
            ("file-write*", "repo/a", ""),
            ("file-write*", "out/a", ""),
            ("file-write*", "project/new", "service.files"),
            ("file-write-data", "traces.jsonl", "service.egress"),
            ("file-read-data", "traces.jsonl", ""),
            ("file-link", "notes/a", ""),
            ("file-read-data", ".aws/config", "tool.git"),
            ("file-read-metadata", ".ssh/id_rsa", ""),
            ("file-read-data", "box.toml", ""),
            ("file-write-data", "policy.dw", ""),
            ("file-read-data", "state/private/history/a", "service.decider"),
            ("file-read-metadata", "state/private/record", ""),
            (
                "file-read-data",
                "state/trust/cert.pem",
                "agent mcp.notes programs python shell tool.git",
            ),
            ("file-write-data", "state/bin/bash", ""),
            ("process-exec", "kit/tool", agents),
            ("process-exec", "notes/a", "programs python shell"),
        ],
    );
    assert_eq!(profiles.who("file-read-data", Folder(&test_box.at("names"))), agents);
    assert!(!profiles.0["agent"].allows("process-exec", File("/usr/bin/curl".as_ref())));
    assert!(
        profiles.0["agent"].allows("process-exec", File(&Path::new(RUNTIME_DIR).join("alias")))
    );
    assert!(
        profiles.0["service.egress"]
            .allows("file-read-metadata", File(&test_box.at("traces.jsonl")))
    );
    assert!(!test_box.has("state"), "printing a profile makes no box");
}

#[test]
fn a_path_with_quotes_backslashes_and_accents_is_only_a_path() {
    let (test_box, profiles) = whole_box();
    let top = test_box.at(AWKWARD);
    let agents = "agent programs python shell";
    profiles.assert_files(
        &top,
        &[
            ("file-read-data", "open", agents),
            ("file-write-create", "new/.env.example", agents),
            ("file-read-data", "secret", ""),
            ("file-write-unlink", "secret", ""),
            ("file-link", "secret", ""),
            ("file-write-create", "new/.env", ""),
            ("file-write-create", "NEW/.Env", ""),
            ("file-write-unlink", "new", ""),
            ("file-write-unlink", "", ""),
        ],
    );
    assert_eq!(profiles.who("file-read-data", File(&test_box.at("a "))), "");
    assert_eq!(profiles.who("file-write-create", Folder(&top.join("new"))), agents);
    assert_eq!(profiles.who("file-write-create", Link(&top.join("new"))), "");
}

#[test]
fn any_name_is_granted_and_denied_as_itself() {
    let pieces = [
        "a", "B", "\"", "\\", "(", ")", " ", ";", "#", "é", "e\u{301}", "日", ".", "$", "|", "^",
        "+",
    ];
    let test_box = TestBox::portable();
    let mut random = fastrand::Rng::with_seed(8);
    let mut name = |number| {
        format!(
            "{number}x{}",
            (0..6).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>()
        )
    };
    let pairs: Vec<_> = (0..60).map(|number| [name(number), name(number)]).collect();
    pairs.iter().for_each(|[folder, _]| _ = test_box.write(&format!("{folder}/open"), ""));
    let list = |each: fn(&[String; 2]) -> String| {
        pairs.iter().map(|pair| format!("'{}',", each(pair))).collect::<String>()
    };
    let folders = list(|pair| pair[0].clone());
    let denied = list(|pair| pair.join("/"));
    test_box.config(&format!("[agent]\ncommand = ['bash']\nworkspace = 'project'\nfilesystem = {{ write = [{folders}], deny = [{denied}] }}"));
    let profiles = Profiles::of(test_box.bulkhead("profile", &["agent"]).ok());
    for [folder, file] in &pairs {
        let cases = [("open", "agent"), (file, ""), (&file.to_uppercase(), "")];
        profiles.assert_files(
            &test_box.at(folder),
            &cases.map(|(path, who)| ("file-write-create", path, who)),
        );
    }
}

#[test]
fn the_agent_reaches_only_its_checkpoints() {
    let (_test_box, profiles) = whole_box();
    profiles.assert_files(
        RUNTIME_DIR.as_ref(),
        &[
            ("network-outbound", "shell.sock", "agent"),
            ("network-outbound", "calls.sock", "shell"),
            ("network-outbound", "files-shell.sock", "shell"),
            ("network-outbound", "files-python.sock", "python"),
            ("network-outbound", "operator.sock", ""),
            ("network-outbound", "bus/shell/bus.sock", "service.decider service.shell"),
            ("network-outbound", "bus/admin.sock", "service.decider"),
            ("network-outbound", "/private/var/run/docker.sock", ""),
            ("file-write-create", "tmp-1/a", "tool.git"),
            ("file-read-metadata", "bus/restart-state", "service.decider"),
            ("file-write-data", "bus/restart-state", "service.decider"),
            ("file-read-data", "stranger", ""),
        ],
    );
    let shared = "agent mcp.notes programs python service.egress shell";
    let open = "mcp.notes service.egress";
    for (operation, target, expected) in [
        ("network-outbound", Remote("localhost:50000"), shared),
        ("network-outbound", Remote("localhost:50002"), "mcp.notes service.egress tool.git"),
        ("network-outbound", Remote("localhost:22"), open),
        ("network-outbound", Remote("example.com:50000"), open),
        ("network-bind", Local("localhost:5173"), "agent programs python shell"),
        ("network-bind", Local("localhost:8080"), ""),
        ("mach-lookup", Name("com.apple.SecurityServer"), ""),
        ("mach-lookup", Name("com.apple.coreservices.launchservicesd"), ""),
        ("mach-lookup", Name("com.apple.trustd.agent"), "mcp.notes"),
        ("mach-lookup", Name("com.apple.bsd.dirhelper"), ""),
        ("mach-lookup", Name("com.apple.FSEvents"), ""),
        ("ipc-posix-shm-read-data", Name("/psm_1"), ""),
        ("system-fcntl", Name("80"), ""),
        ("system-fcntl", Name("110"), ""),
        ("sysctl-read", Name("kern.procargs2"), ""),
        ("sysctl-read", Name("kern.proc.all"), ""),
        ("sysctl-read", Name("kern.proc.pid.7"), "agent mcp.notes programs python shell tool.git"),
        ("signal", Name("others"), ""),
        ("process-info-pidinfo", Name("others"), ""),
        ("process-fork", Name(""), "agent mcp.notes programs python shell tool.git"),
        ("file-read-data", File("/dev/ttys001".as_ref()), ""),
        ("file-mount", Folder("/".as_ref()), ""),
    ] {
        assert_eq!(profiles.who(operation, target), expected, "{operation}");
    }
    for (operation, name) in [("system-fcntl", "1"), ("sysctl-read", "kern.maxproc")] {
        assert!(profiles.0.values().all(|profile| profile.allows(operation, Name(name))), "{name}");
    }
    // The launcher finds the box's leftover processes by this.
    assert_eq!(
        profiles
            .who("file-read-data", File(&Path::new(RUNTIME_DIR).join("member")))
            .split(' ')
            .count(),
        13
    );
}

#[test]
fn a_presets_profile_keeps_secrets_and_hooks_even_before_they_exist() {
    let test_box = TestBox::portable();
    test_box.outside("git init -q").ok();
    let mut command = test_box.host(binary());
    let printed = Running::start(
        command.current_dir(test_box.at("project")).args(["profile", "programs", "--", "git"]),
    )
    .finish();
    Profiles::of(printed.ok()).assert_files(
        &test_box.at("project"),
        &[
            ("file-write-data", "README.md", "programs"),
            ("file-write-create", ".git/index.lock", "programs"),
            ("file-read-data", ".git/config", "programs"),
            ("file-read-data", ".env", ""),
            ("file-write-data", ".git/config", ""),
            ("file-write-unlink", ".git", ""),
            ("file-write-create", ".git/hooks/pre-commit", ""),
            ("file-write-create", ".Claude/Settings.json", ""),
            ("file-write-create", ".claude/notes.md", "programs"),
        ],
    );
}

#[test]
fn an_agent_that_may_run_a_stub_may_run_what_that_starts() {
    let test_box = TestBox::portable();
    let tools = Path::new("/Library/Developer/CommandLineTools");
    for (exec, git, clang) in
        [("", "", ""), ("'/usr/bin/git'", "agent", ""), ("'/usr'", "agent", "agent")]
    {
        test_box.config(&format!(
            "[agent]\ncommand = ['bash']\nworkspace = 'project'\nfilesystem.exec = [{exec}]"
        ));
        Profiles::of(test_box.bulkhead("profile", &["agent"]).ok()).assert_files(
            tools,
            &[
                ("process-exec", "usr/bin/git", git),
                ("process-exec", "usr/libexec/git-core/git-remote-http", git),
                ("process-exec", "usr/bin/clang", clang),
            ],
        );
    }
}

#[test]
fn an_unknown_name_gets_the_known_ones() {
    TestBox::portable()
        .bulkhead("profile", &["tool.git"])
        .exits(1)
        .says("name one of agent, programs, python, shell, service.decider");
}
