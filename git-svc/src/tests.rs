//! Real git makes the packs and objects, and is the oracle for ancestry.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use gix_hash::{Kind, ObjectId};

use crate::ancestry::Graph;
use crate::calls::is_a_commit_or_tag;
use crate::commands::{CommandError, Commands, MAX_REFS};
use crate::pack::Pack;
use crate::push::operation;

const ONE: &str = "1111111111111111111111111111111111111111";
const ZERO: &str = "0000000000000000000000000000000000000000";

fn git(folder: &Path, words: &str, input: &str) -> Vec<u8> {
    let mut command = std::process::Command::new("git");
    command.env_clear().env("PATH", std::env::var("PATH").unwrap()).current_dir(folder);
    command.args(["-c", "user.name=A", "-c", "user.email=a@a.test"]).args(words.split(' '));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "git {words}");
    output.stdout
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap().trim_end().into()
}

/// A random history with merges. Its long messages make git store commits as deltas.
fn history(folder: &Path, hash: &str) -> Vec<String> {
    git(folder, &format!("init -q --bare --object-format={hash}"), "");
    let tree = text(git(folder, "mktree", ""));
    let mut random = fastrand::Rng::with_seed(21);
    let mut commits = Vec::<String>::new();
    for number in 0..16 {
        let parents = random.choose_multiple(commits.iter(), random.clone().usize(1..3));
        let parents: String = parents.iter().map(|id| format!(" -p {id}")).collect();
        let message = format!("{number}{}", " high and low tide".repeat(40));
        commits.push(text(git(folder, &format!("commit-tree {tree}{parents}"), &message)));
    }
    commits
}

fn packets(lines: &[&str]) -> Vec<u8> {
    let packet = |line: &&str| {
        if line.is_empty() { "0000".into() } else { format!("{:04x}{line}", line.len() + 4) }
    };
    lines.iter().map(packet).collect::<String>().into()
}

#[test]
fn ancestry_from_a_pack_or_a_batch_is_what_git_says() {
    for (name, hash, deltas) in
        [("sha1", Kind::Sha1, " --delta-base-offset"), ("sha256", Kind::Sha256, "")]
    {
        let folder = tempfile::tempdir().unwrap();
        let commits = history(folder.path(), name);
        let list = commits.join("\n") + "\n";
        let pack = git(folder.path(), &format!("pack-objects -q --revs --stdout{deltas}"), &list);
        let mut graphs = [Graph::default(), Graph::default()];
        let pack = Pack::spool(&*pack, folder.path().to_str().unwrap(), hash).unwrap();
        pack.add_commits_to(&mut graphs[0]);
        graphs[1].add_batch(&*git(folder.path(), "cat-file --batch", &list), hash).unwrap();
        let id = |hex: &String| ObjectId::from_hex(hex.as_bytes()).unwrap();
        for new in &commits {
            let ancestors = text(git(folder.path(), &format!("rev-list {new}"), ""));
            for (old, graph) in
                commits.iter().flat_map(|old| graphs.iter().map(move |it| (old, it)))
            {
                assert_eq!(graph.prove(id(old), id(new)).is_ok(), ancestors.contains(old));
            }
        }
    }
}

#[test]
fn a_commit_under_a_false_id_proves_nothing() {
    let content =
        format!("tree {ONE}\nparent {ONE}\nauthor A <a> 1 +0000\ncommitter A <a> 1 +0000\n\nA\n");
    let claimed = "2".repeat(40);
    let mut graph = Graph::default();
    graph
        .add_batch(
            format!("{claimed} commit {}\n{content}\n", content.len()).as_bytes(),
            Kind::Sha1,
        )
        .unwrap();
    let id = |hex: &str| ObjectId::from_hex(hex.as_bytes()).unwrap();
    assert!(graph.prove(id(ONE), id(&claimed)).is_err());
    let real = graph.add(content.as_bytes(), Kind::Sha1).unwrap();
    assert!(graph.prove(id(ONE), real).is_ok());
}

#[test]
fn a_pack_that_is_cut_changed_or_continued_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let list = history(folder.path(), "sha1").join("\n") + "\n";
    let whole = git(folder.path(), "pack-objects -q --revs --stdout", &list);
    let followed = [&whole, b"more".as_slice()].concat();
    let kept = Pack::spool(&*followed, folder.path().to_str().unwrap(), Kind::Sha1).unwrap();
    assert_eq!(
        [kept.bytes, kept.open().unwrap().metadata().unwrap().len()],
        [whole.len() as u64; 2]
    );
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let mut pack = whole.clone();
        let place = random.usize(..pack.len());
        if random.bool() {
            pack.truncate(place);
        } else {
            pack[place] ^= random.u8(1..);
        }
        assert!(
            Pack::spool(&*pack, folder.path().to_str().unwrap(), Kind::Sha1).is_err(),
            "{place}"
        );
    }
}

#[test]
fn each_command_gets_its_operation_and_the_pack_stays_unread() {
    let head = packets(&[
        &format!("shallow {ONE}\n"),
        &format!("{ZERO} {ONE} refs/heads/a\0 report-status push-options"),
        &format!("{ONE} {ZERO} refs/heads/b\n"),
        &format!("{ONE} {ONE} refs/heads/é"),
        &format!("{ONE} {ONE} refs/tags/d"),
        "",
        "ci.skip",
        "",
    ]);
    let whole = [&head, &b"PACK"[..]].concat();
    let mut rest = whole.as_slice();
    let commands = Commands::read(&mut rest).unwrap();
    assert!(commands.has_options && commands.packets == head && rest == b"PACK");
    let operations =
        |proved| Vec::from_iter(commands.list.iter().map(|it| operation(it, || proved)));
    assert_eq!(operations(true), ["create", "delete", "update", "force"]);
    assert_eq!(operations(false), ["create", "delete", "force", "force"]);
}

#[test]
fn a_list_that_a_server_could_read_otherwise_is_refused() {
    let first = format!("{ZERO} {ONE} refs/heads/a\0report-status");
    for second in [
        "HEAD",
        "refs/heads/a/../main",
        "refs/heads/a\0b",
        "refs/heads/a\nb",
        "refs/heads/a b",
        "refs//main",
    ] {
        let head = packets(&[&first, &format!("{ZERO} {ONE} {second}"), ""]);
        assert!(matches!(Commands::read(&*head), Err(CommandError::Name)), "{second}");
    }
    let mixed = format!("{ZERO} {ONE}{} refs/heads/a", "1".repeat(24));
    assert!(matches!(Commands::read(&*packets(&[&mixed, ""])), Err(CommandError::Malformed)));
    assert!(matches!(Commands::read(&*packets(&["push-cert\0a", ""])), Err(CommandError::Signed)));
    let many = vec![first.split('\0').next().unwrap(); MAX_REFS + 1];
    assert!(matches!(Commands::read(&*packets(&many)), Err(CommandError::TooMany)));
}

#[test]
fn what_is_passed_on_of_a_damaged_list_names_the_refs_that_were_decided() {
    let whole = packets(&[
        &format!("{ZERO} {ONE} refs/heads/a\0report-status"),
        &format!("{ONE} {ZERO} refs/b"),
        "",
    ]);
    let names =
        |commands: &Commands| Vec::from_iter(commands.list.iter().map(|it| it.name.clone()));
    let mut random = fastrand::Rng::with_seed(5);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut head = whole.clone();
        head[random.usize(..whole.len())] = *random.choice(b"012af \0\n/.\xff").unwrap();
        let Ok(commands) = Commands::read(&*head) else { continue };
        accepted += 1;
        assert!(head.starts_with(&commands.packets));
        assert_eq!(names(&Commands::read(&*commands.packets).unwrap()), names(&commands));
    }
    assert!(accepted > 100);
}

#[test]
fn only_a_commit_or_a_tag_can_be_signed() {
    let folder = tempfile::tempdir().unwrap();
    let commit = history(folder.path(), "sha1").remove(1);
    git(folder.path(), &format!("tag -m One v1 {commit}"), "");
    assert!(is_a_commit_or_tag(&git(folder.path(), &format!("cat-file commit {commit}"), "")));
    assert!(is_a_commit_or_tag(&git(folder.path(), "cat-file tag v1", "")));
    for other in [
        "",
        "I owe you.\n",
        "certificate version 0.1\npusher a\n\n",
        &format!("tree {ONE}\n\nI owe you.\n"),
    ] {
        assert!(!is_a_commit_or_tag(other.as_bytes()), "{other}");
    }
}
