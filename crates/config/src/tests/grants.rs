//! The `filesystem` lists.

use super::*;
use crate::List;

fn fixture() -> Fixture {
    let fixture = Fixture::new();
    fixture.file("data/inner/file", "");
    fixture
}

fn lists(fixture: &Fixture, lists: &str) -> Result<Config, ConfigError> {
    fixture.load_agent(&format!("[agent.filesystem]\n{lists}"))
}

#[test]
fn every_list_is_read() {
    let fixture = fixture();
    let agent = agent(lists(
        &fixture,
        "read = ['@/data']\nwrite = ['@/data']\nread_file = ['@/bin/agent']\n\
         write_file = ['@/bin/agent']\nlist = ['@/data']\nmetadata = ['@/data']\n\
         exec = ['@/bin/agent']\ndeny = ['@/data/inner', '~/absent/too']",
    ));
    let grants: Vec<_> = agent.grants.iter().map(|it| (it.list.name(), it.is_folder)).collect();
    let expected = [
        ("read", true),
        ("write", true),
        ("read_file", false),
        ("write_file", false),
        ("list", true),
        ("metadata", true),
        ("exec", false),
    ];
    assert_eq!(grants, expected);
    assert_eq!(agent.deny, [fixture.path("data/inner"), fixture.path("home/absent/too")]);
}

#[test]
fn a_wrong_entry_is_refused_in_the_words_of_strands_box() {
    let fixture = fixture();
    fixture.fifo("pipe");
    fixture.program("bin/setuid", "");
    fixture.chmod("bin/setuid", 0o4755);
    for (entries, reason) in [
        (
            "read = ['@/da*']",
            "`filesystem.read` path \"@/da*\" must be exact and contain no pattern",
        ),
        ("deny = ['.env.{a,b}']", "`filesystem.deny` path \".env.{a,b}\" must be exact"),
        ("list = [\"a\\nb\"]", "`filesystem.list` path \"a\\nb\" must be exact"),
        ("read = ['@/bin/../data']", "`filesystem.read` path \"@/bin/../data\" carries `..`; name"),
        ("read = ['@/data', '../data/']", "`filesystem.read` path @/data is duplicated"),
        ("read = ['@/no']", "@/no is not there: No such file or directory (os error 2)"),
        ("read_file = ['@/data']", "@/data is a directory; `read_file` names one file"),
        ("write_file = ['@/data']", "@/data is a directory; `write_file` names one file"),
        ("list = ['@/bin/agent']", "@/bin/agent is a file, and `list` enumerates a directory tree"),
        ("metadata = ['@/bin/agent']", "@/bin/agent is a file, and a file's metadata comes with"),
        ("exec = ['@/data/inner/file']", "@/data/inner/file is not an executable regular file"),
        ("exec = ['@/bin/setuid']", "@/bin/setuid is a setuid or setgid program"),
        ("write = ['@/pipe']", "@/pipe is neither a regular file nor a directory"),
        ("read = ['@/data/inner', '@/data']", "@/data/inner lies inside @/data, granted by `read`"),
        (
            "write = ['@/data']\nwrite_file = ['@/data/inner/file']",
            "@/data/inner/file lies inside @/data, granted by `write`",
        ),
        (
            "deny = ['@/data']\nlist = ['@/data/inner']",
            "@/data/inner is at or inside @/data, which no grant reaches",
        ),
    ] {
        fixture.assert_refused(lists(&fixture, entries), &format!("\" is refused: {reason}"));
        fixture.assert_refused(lists(&fixture, entries), "`[agent]` filesystem entry \"");
    }
}

#[test]
fn brackets_in_a_real_name_are_no_pattern() {
    let fixture = fixture();
    let folder = fixture.folder("app/[id]");
    let agent = agent(lists(&fixture, "read = ['@/app/[id]']\ndeny = ['@/app/[id]/absent']"));
    assert_eq!(agent.grants[0].path, folder);
}

#[test]
fn the_system_cannot_be_granted() {
    let fixture = fixture();
    fixture.link("devices", "/dev");
    for path in [
        "/",
        "/usr",
        "/bin",
        "/etc",
        "/tmp",
        "/etc/shadow",
        "/etc/sudoers.d/x",
        "/var/db",
        "/dev/null",
        "/proc/self/cwd",
        "/sys/kernel",
        "/run/user",
        "@/devices/null",
    ] {
        let result = lists(&fixture, &format!("read = ['{path}']"));
        fixture.assert_refused(result, "is refused beneath every grant: ");
    }
    assert_eq!(agent(lists(&fixture, "read = ['/usr/lib', '/usr/bin/env']")).grants.len(), 2);
    fixture.assert_refused(lists(&fixture, "write = ['/usr/lib']"), "it is a system directory");

    let config = lists(&fixture, "metadata = ['/tmp']").unwrap();
    assert!(config.agent.unwrap().grants.is_empty() && config.warnings[0].contains("adds nothing"));
}

#[test]
fn a_credential_store_can_be_named_but_not_enclosed() {
    let fixture = fixture();
    fixture.file("home/.aws/config", "");
    fixture.folder("home/.config/editor");
    let agent = agent(lists(&fixture, "read = ['~/.aws/config', '~/.config/editor']"));
    let stores: Vec<_> = agent.grants.into_iter().map(|grant| grant.credential_store).collect();
    assert_eq!(stores, [Some(fixture.path("home/.aws")), None]);
    fixture.assert_refused(
        lists(&fixture, "list = ['~']"),
        "encloses the credential store @/home/.aws",
    );
    fixture.assert_refused(lists(&fixture, "read = ['~/.config']"), "store @/home/.config/gcloud");
}

#[test]
fn a_credential_store_is_followed_through_its_link() {
    let fixture = fixture();
    fixture.link("home/.ssh", "@/data/inner");
    fixture.assert_refused(lists(&fixture, "read = ['@/data']"), "credential store @/home/.ssh");
    let config = lists(&fixture, "read = ['@/data/inner/file']").unwrap();
    assert!(config.credential_stores.contains(&fixture.path("data/inner")));
    assert_eq!(config.agent.unwrap().grants[0].credential_store, Some(fixture.path("home/.ssh")));
}

#[test]
fn no_grant_is_in_or_around_the_box_folder() {
    let fixture = fixture();
    let load = |grant: &str| {
        fixture.load(&format!(
            "box_dir = '@/data/inner'\n[agent]\ncommand = ['agent']\nfilesystem.{grant}"
        ))
    };
    load("read = ['@/bin']").unwrap();
    for grant in ["list = ['@/data']", "read = ['@/data/inner/file']"] {
        fixture.assert_refused(load(grant), "is in or around the box directory @/data/inner");
    }
}

#[test]
fn the_config_and_the_policy_can_be_read_but_never_written() {
    let fixture = fixture();
    fixture.folder("conf/tmp");
    fixture.link("bin/policy.dw", "@/data/inner/file");
    let load = |grant: &str| {
        fixture.load(&format!(
            "policy = '@/bin/policy.dw'\n[agent]\ncommand = ['agent']\nfilesystem = {{ {grant} }}"
        ))
    };
    assert!(agent(load("read = ['.', '@/data/inner'], write = ['tmp']")).cut_out.is_empty());
    assert_eq!(agent(load("write = ['@/data']")).cut_out, [fixture.path("data/inner")]);
    for (grant, expected) in [
        ("write = ['.']", "`write` reaches this box's config file, @/conf/box.toml"),
        ("write = ['@/data/inner']", "`write` reaches this box's policy file, @/data/inner/file"),
        ("write_file = ['@/data/inner/file']", "`write_file` reaches this box's policy file"),
        ("write = ['@/bin']", "`write` reaches this box's policy file, @/bin/policy.dw"),
        ("read = ['@/data'], list = ['@/data/inner']", "@/data/inner, which no grant reaches"),
    ] {
        fixture.assert_refused(load(grant), expected);
    }
}

#[test]
fn a_link_is_resolved_and_reported() {
    let fixture = fixture();
    let link = fixture.link("home/link", "../data");
    let config = lists(&fixture, "read = ['~/link/inner']\ndeny = ['~/link/absent']").unwrap();
    let expected =
        "`[agent]` filesystem entry \"~/link/inner\" leads through a symbolic link to @/data/inner";
    assert_eq!(config.warnings[1], fixture.expand(expected));
    let agent = config.agent.unwrap();
    assert_eq!(agent.grants[0].path, fixture.path("data/inner"));
    assert_eq!(agent.grants[0].through_link, Some(link.join("inner")));
    assert_eq!(agent.deny, [fixture.path("data/absent")]);
}

#[test]
fn a_link_that_the_box_could_have_made_may_not_lead_out() {
    let fixture = fixture();
    fixture.folder("project/real");
    fixture.link("project/near", "real");
    fixture.link("project/far", "@/data");
    fixture.link("bin/far", "@/data");
    lists(&fixture, "read = ['@/project/near', '@/bin/far']").unwrap();
    let expected = "@/project/far is a symbolic link that leads out of @/project";
    fixture.assert_refused(lists(&fixture, "read = ['@/project/far']"), expected);
    fixture.assert_refused(fixture.load("[files]\nroots = ['@/project/far/inner']"), expected);
    fixture
        .assert_refused(lists(&fixture, "read = ['@/bin/far']\nwrite = ['@/bin']"), "out of @/bin");
}

#[test]
fn a_deny_that_misses_the_workspace_is_reported() {
    let fixture = fixture();
    fixture.file("project/.env", "");
    assert!(lists(&fixture, "deny = ['../project/.env']").unwrap().warnings.is_empty());
    let warnings = lists(&fixture, "deny = ['.env']").unwrap().warnings;
    assert!(
        warnings[0].contains(&fixture.expand("denies @/conf/.env, not the file in the workspace"))
    );
}

#[test]
fn a_tool_has_no_metadata_or_exec_list() {
    let fixture = fixture();
    let load = |list: List| {
        fixture
            .load(&format!("[tool.t]\ncommand = ['agent']\nfilesystem.{} = ['@/bin']", list.name()))
    };
    load(List::Read).unwrap();
    fixture.assert_refused(load(List::Exec), "`filesystem.exec` is for `[agent]` only");
    fixture
        .assert_refused(load(List::Metadata), "`[tool.t]` filesystem entry \"@/bin\" is refused");
}

#[test]
fn a_recheck_notices_a_swap() {
    type Replace = fn(&Fixture);
    let swaps: [(&str, Replace, &str); 6] = [
        (
            "data/inner",
            |fixture| _ = fixture.link("data/inner", "@/moved"),
            "is a symbolic link now",
        ),
        ("data", |fixture| _ = fixture.link("data", "@/moved"), "lies behind a symbolic link now"),
        ("data/inner", |fixture| _ = fixture.file("data/inner", ""), "is no longer a directory"),
        ("data/inner", |_| (), "@/data/inner is not there"),
        ("bin/agent", |fixture| fixture.fifo("bin/agent"), "is no longer a regular file"),
        ("bin/agent", |fixture| _ = fixture.link("bin/agent", "@/moved"), "is a symbolic link now"),
    ];
    for (moved, replace, expected) in swaps {
        let fixture = fixture();
        let agent = agent(lists(&fixture, "read = ['@/data/inner']"));
        agent.recheck().unwrap();
        fs::rename(fixture.path(moved), fixture.path("moved")).unwrap();
        replace(&fixture);
        fixture.assert_refused(agent.recheck(), expected);
    }
}
