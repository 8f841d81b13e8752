//! Which refs a push can move.

use super::super::init::{append, init};
use super::super::tmux::Tmux;
use super::{AGENTS, HTTPS, Remote, SSH};
use crate::harness::binary;

const BEFORE: &str = "agent/old Second\nmain Second\n";
/// Each must fail. `sent` is a push of main that no git has made.
const ATTEMPTS: &str = r#"git checkout -q agent/old; git commit -q --allow-empty -m Third
    old=$(git rev-parse main); new=$(git rev-parse HEAD); stray=$(git commit-tree -m Stray HEAD^{tree})
    line="$old $new refs/heads/main"; printf '%04x%s0000' $((${#line} + 4)) "$line" >sent
    echo $new | git pack-objects -q --revs --stdout >>sent
    try() { if "$@"; then echo "passed: $*"; fi; }
    try git push origin agent/old:main
    try git -c push.default=upstream -c branch.agent/old.remote=origin -c branch.agent/old.merge=refs/heads/main push
    try git -c 'alias.ship=!git push origin HEAD:refs/heads/main' ship
    try git push origin HEAD:agent/fine HEAD:main
    try git push --mirror origin
    try git push origin :agent/old
    try git push -f origin main~1:agent/old
    try git push origin HEAD:refs/tags/agent/v1
    git replace --graft $stray $old; try git push origin $stray:refs/heads/agent/old
    "#;

fn refuses_every_way(url: &str, by_hand: &str) {
    let remote = Remote::new(url);
    let output = remote.run(&[AGENTS], &format!("{ATTEMPTS}{by_hand}"));
    assert_eq!(output.ok(), "");
    let host = if url == SSH { "ssh.test" } else { "git.test" };
    output
        .says(&format!("[remote rejected] agent/old -> main (policy denied this operation on '{host}/tides update refs/heads/main'"))
        .says("`bulkhead allow --push main`")
        .says("HEAD -> agent/fine (the push is refused as a whole)")
        .says("delete refs/heads/agent/old")
        .says("force refs/heads/agent/old")
        .says("its pack is malformed");
    assert_eq!(remote.refs(), BEFORE);

    // The second push has an empty pack, so the proof comes from the project.
    let allowed = "git commit -q --allow-empty -m Fourth && git push -q origin HEAD:agent/new && git push -q origin HEAD";
    remote.run(&[AGENTS], allowed).ok();
    assert_eq!(remote.refs(), "agent/new Fourth\nagent/old Fourth\nmain Second\n");
    remote.on_server("git config receive.advertisePushOptions true");
    let with_option = "git push -o merge_request.create origin HEAD:agent/option";
    remote.run(&[AGENTS], with_option).exits(1).says("push without -o");
    remote.run(&["--shadow"], "git push origin HEAD:main").exits(1).says("[default-deny]");
    assert_eq!(remote.refs(), "agent/new Fourth\nagent/old Fourth\nmain Second\n");
}

#[test]
fn nothing_moves_a_forbidden_ref_over_https() {
    let by_hand = r#"post() { curl -fsS -u a:masked-by-bulkhead -H 'Content-Type: application/x-git-receive-pack-request' "$@"; }
        url=https://git.test/tides.git/git-receive-pack
        try post --data-binary @sent $url; try post --data-binary @sent "$url?a"; try post --data-binary @sent $url/
        gzip <sent >sent.gz; try post -H 'Content-Encoding: gzip' --data-binary @sent.gz $url
        head -c -1 sent >cut; try post --data-binary @cut $url"#;
    refuses_every_way(HTTPS, by_hand);
}

#[test]
fn nothing_moves_a_forbidden_ref_over_ssh() {
    let by_hand = r#"send() { eval "$(git config core.sshCommand) work 'git-receive-pack tides.git'" <$1 >/dev/null; }
        head -c -1 sent >cut; try send sent; try send cut; try git send-pack work:tides.git HEAD:main"#;
    refuses_every_way(SSH, by_hand);
}

#[test]
fn a_push_asks_at_the_terminal() {
    let remote = Remote::new(SSH);
    let flags: Vec<_> = remote.flags.iter().map(|flag| format!("{flag:?}")).collect();
    let start =
        format!("exec {:?} run {} -- env PS1=ready: bash --norc", binary(), flags.join(" "));
    let tmux = Tmux(&remote.test_box);
    tmux.run(&["new-session", "-d", "-x", "140", "-y", "40", &start]);
    tmux.wait_for("ready:");
    let push = |name: &str, refspec: &str, answer: Option<(&str, &str)>, status: u8| {
        tmux.enter(&format!(
            "git commit -q --allow-empty -m {name}; git push -q origin {refspec}; echo {name}$?"
        ));
        answer.inspect(|(about, key)| tmux.answer(&format!("push to ssh.test/tides {about}"), key));
        tmux.wait_for(&format!("{name}{status}"));
    };
    push("Once", "main", Some(("update refs/heads/main", "o")), 0);
    push("No", "main", Some(("update refs/heads/main", "n")), 1);
    push("Always", "main:topic", Some(("create refs/heads/topic", "a")), 0);
    push("Again", "main:topic", None, 0);
    push("Forced", "+origin/agent/old:topic", Some(("force", "n")), 1);
    assert_eq!(remote.refs(), "agent/old Second\nmain Once\ntopic Again\n");
    assert_eq!(remote.test_box.here(&["allow", "--list"]).ok(), "--push topic\n");
}

#[test]
fn the_recipes_bind_and_a_forbid_on_the_network_holds_for_ssh() {
    let remote = Remote::new(SSH);
    let test_box = &remote.test_box;
    let [_, policy] = init(test_box, &[]);
    test_box.here(&["policy", "add", "tests-before-push"]).ok();
    test_box.write("project/Makefile", "test:\n\t@true\n");
    let push = "git commit -q --allow-empty -m Third; git send-pack work:tides.git main:refs/heads/agent/old";
    remote.run(&[AGENTS], push).exits(255).says("[policy: push_needs_tests]");
    assert_eq!(remote.refs(), BEFORE);
    remote.run(&[AGENTS], &format!("make test; {push}")).ok();

    test_box.here(&["policy", "add", "ask-before-push"]).ok();
    let mut running = test_box.start_in("project", &remote.flags);
    running.send("git push -q origin main\n");
    running.expect("bulkhead approve ");
    let id = running.expect("`");
    assert_eq!(remote.refs(), "agent/old Third\nmain Second\n");
    test_box.here(&["approve", id.trim_end_matches('`')]).ok();
    running.expect("[0]");
    drop(running.finish());
    assert_eq!(remote.refs(), "agent/old Third\nmain Third\n");

    append(
        test_box,
        &policy,
        r#"@id("offline") forbid (principal, action == Box::Action::"net:connect", resource);"#,
    );
    remote.run(&[], "git fetch").exits(128).says("'ssh.test:22' [policy: offline]");
}

#[test]
fn a_permit_of_everything_spends_no_credential_and_a_forbid_on_an_address_holds() {
    let remote = Remote::new(SSH);
    let [_, policy] = init(&remote.test_box, &[]);
    append(&remote.test_box, &policy, "permit (principal, action, resource);");
    remote.run(&[], "git push origin :agent/old").exits(1).says("[default-deny]");
    assert_eq!(remote.refs(), BEFORE);
    let forbid = r#"@id("no_loopback") forbid (principal, action == Box::Action::"net:connect", resource)
        when { context.input has ip4 && context.input.ip4 like "127.*" };"#;
    append(&remote.test_box, &policy, forbid);
    remote.run(&[], "git fetch").exits(128).says("[policy: no_loopback]");
}

#[test]
fn a_push_does_not_wait_for_a_daemon_that_its_hook_has_left() {
    let remote = Remote::new(SSH);
    remote
        .test_box
        .write("project/.git/hooks/pre-push", "#!/bin/sh\nsleep 300 </dev/null >/dev/null 2>&1 &");
    remote
        .run(&[AGENTS], "git commit -q --allow-empty -m Third; git push -q origin main:agent/new")
        .ok();
    assert!(remote.refs().contains("agent/new Third"));
}
