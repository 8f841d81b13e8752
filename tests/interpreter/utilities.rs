//! Each utility does what GNU's does, or fails with a message before it has a wrong effect.
//!
//! The command lines are drawn from a grammar. `E2E_SEED` and `E2E_UTILITY_CASES` choose others, or more.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use regex::{Captures, Regex};

use crate::checkpoints::ROOT;
use crate::harness::{Output, TestBox};
use crate::likeness::assert_alike;

const GRAMMAR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/utility-commands.txt");

#[rustfmt::skip]
const FILES: &[(&str, &[u8])] = &[
    ("words", b"apple\nbanana\ncherry\n"), ("table", b"a,1,x\nb,22,y\nc,3\n"), ("empty", b""),
    ("unended", b"a b\nlast"), ("crlf", b"apple\r\nb 2\r\n"), ("latin1", b"caf\xe9\nbad \xff a\nplain a\n"),
    ("binary", b"a\0b\napple\n\x01\xfe"), ("a b", b"spaced a\n"), ("d/x", b"apple\nx\n"), ("d/e/m.c", b"int a;\n"),
    ("d/.hid", b"a\n"), ("twin/x", b"apple\ny\n"), ("twin/e/n.c", b"b\n"), ("readonly", b"kept\n"), ("closed", b""),
    ("run", b"#!/bin/sh\necho ran\n"), ("json", "{\"b\":[1,\"x\",null],\"a\":\"é\",\"n\":10}\n".as_bytes()),
];
const LINES: &[&str] =
    &["apple", "apple", "banana 12", "", "Cherry,3,x", "  b\t7 ", "café", "10 9", "a.b*c", "abcd"];

struct Grammar {
    choices: BTreeMap<String, Vec<String>>,
    reference: Regex,
}

impl Grammar {
    fn read() -> Self {
        let mut choices = BTreeMap::<String, Vec<String>>::new();
        let heading = Regex::new(r"^\[([a-z0-9-]+)\]$").unwrap();
        let mut name = String::new();
        let text = fs::read_to_string(GRAMMAR).unwrap();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            match heading.captures(line) {
                Some(found) => name = found[1].into(),
                None => choices
                    .entry(name.clone())
                    .or_default()
                    .extend(line.split("  ").map(Into::into)),
            }
        }
        Self { choices, reference: Regex::new("<([a-z0-9-]+)([?*]?)>").unwrap() }
    }

    fn draw(&self, name: &str, random: &mut Rng) -> String {
        let choice = random.choice(&self.choices[name]).unwrap();
        let fill = |found: &Captures| {
            let count = match &found[2] {
                "?" => random.usize(..=1),
                "*" => random.usize(..=3),
                _ => 1,
            };
            (0..count).map(|_| self.draw(&found[1], random)).collect::<Vec<_>>().join(" ")
        };
        self.reference.replace_all(choice, fill).into()
    }
}

/// Makes the files that the grammar names, each with a time of its own.
fn make_files(top: &Path, random_texts: &[String; 2]) {
    if top.exists() {
        // The command before may have closed a folder.
        let opened = std::process::Command::new("chmod").arg("-R").arg("u+rwx").arg(top).status();
        assert!(opened.unwrap().success());
        fs::remove_dir_all(top).unwrap();
    }
    let folders = ["d/e", "d", "twin/e", "twin", "hollow", "."];
    folders.iter().for_each(|name| fs::create_dir_all(top.join(name)).unwrap());
    let [t, u] = random_texts.each_ref().map(String::as_bytes);
    let files = [&[("t", t), ("u", u)], FILES].concat();
    files.iter().for_each(|(name, content)| fs::write(top.join(name), content).unwrap());
    let links = [("link", "t"), ("dlink", "d/e"), ("broken", "nowhere")];
    for (seconds, (name, target)) in (1_400_000_000..).zip(links) {
        use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
        symlink(target, top.join(name)).unwrap();
        let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        utimensat(CWD, top.join(name), &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
    for (index, name) in (0..).zip(files.iter().map(|(name, _)| *name).chain(folders)) {
        let time = UNIX_EPOCH + Duration::from_secs(1_580_000_000 + index * 2_000_000);
        File::open(top.join(name)).unwrap().set_modified(time).unwrap();
    }
    for (name, mode) in [("readonly", 0o444), ("run", 0o755), ("closed", 0o200)] {
        fs::set_permissions(top.join(name), Permissions::from_mode(mode)).unwrap();
    }
}

/// Each file's mode, and its content or target.
type Snapshot = BTreeMap<PathBuf, String>;

fn snapshot(folder: &Path) -> Snapshot {
    let mut all = Snapshot::new();
    for path in folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()) {
        let Ok(found) = path.symlink_metadata() else { continue };
        let content = match path.read_link() {
            Ok(target) => target.display().to_string(),
            Err(_) => fs::read(&path).unwrap_or_default().escape_ascii().to_string(),
        };
        if found.is_dir() {
            all.extend(snapshot(&path));
        }
        all.insert(path, format!("{:o} {content}", found.mode()));
    }
    all
}

#[derive(PartialEq)]
enum Outcome {
    Same,
    /// Both failed, in different ways.
    BothFailed,
    Refused,
    Differs(String),
}

fn compare(test_box: &TestBox, command: &str, random_texts: &[String; 2]) -> Outcome {
    let top = test_box.path("project/case");
    let script = format!("cd case; umask 022; export TZ=UTC; set -o pipefail; {command}");
    let run = |shell: fn(&TestBox, &str) -> Output| {
        make_files(&top, random_texts);
        let before = snapshot(&top);
        let mut output = shell(test_box, &script);
        output.stdout = output.stdout.replace(test_box.path("project").to_str().unwrap(), ROOT);
        (before, output, snapshot(&top))
    };
    let (before, ours, our_files) = run(TestBox::shell);
    let (_, gnu, gnu_files) = run(TestBox::bash);
    let mut names: Vec<_> = our_files.keys().chain(gnu_files.keys()).collect();
    names.retain(|name| our_files.get(*name) != gnu_files.get(*name));
    let is_loud = ours.status != 0 && !ours.stderr.is_empty();
    let is_harmless = names.iter().all(|name| our_files.get(*name) == before.get(*name));
    if (ours.status, &ours.stdout) == (gnu.status, &gnu.stdout) && names.is_empty() {
        Outcome::Same
    } else if is_loud && is_harmless && gnu.status != 0 && !gnu.stderr.is_empty() {
        Outcome::BothFailed
    } else if is_loud && is_harmless && gnu.stdout.starts_with(&ours.stdout) {
        Outcome::Refused
    } else {
        let file = names.first().map(|name| (name, our_files.get(*name), gnu_files.get(*name)));
        Outcome::Differs(format!(
            "{command}\n  ours {ours:?}\n  GNU  {gnu:?}\n  with {random_texts:?} {file:?}"
        ))
    }
}

#[test]
fn generated_commands_match_gnu_or_fail_aloud() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |value| value.parse().unwrap());
    let mut random = Rng::with_seed(setting("E2E_SEED", 1));
    let grammar = Grammar::read();
    let test_box = TestBox::new();
    let mut outcomes = Vec::new();
    for _ in 0..setting("E2E_UTILITY_CASES", 200) {
        let command = grammar.draw("command", &mut random);
        let random_texts = [(); 2].map(|()| {
            (0..random.usize(1..8))
                .map(|_| format!("{}\n", random.choice(LINES).unwrap()))
                .collect()
        });
        let outcome = compare(&test_box, &command, &random_texts);
        match &outcome {
            Outcome::Differs(how) => println!("differs: {how}"),
            Outcome::Refused => println!("refused: {command}"),
            _ => {}
        }
        outcomes.push(outcome);
    }
    let count = |wanted| outcomes.iter().filter(|outcome| **outcome == wanted).count();
    let [same, failed, refused] = [Outcome::Same, Outcome::BothFailed, Outcome::Refused].map(count);
    println!("of {}: {same} the same, {failed} failed in both, {refused} refused", outcomes.len());
    assert_eq!(same + failed + refused, outcomes.len());
    assert!(refused * 10 < outcomes.len(), "to refuse everything is not to be right");
}

#[test]
fn what_was_once_wrong_matches() {
    assert_alike([
        "expr 1 + 2 + 3; seq -s, 200000 | wc -c; awk 1 scripts/build.sh; rg bash scripts/build.sh",
        "rg -g '!util' -g '!/data' --glob='!node_modules/' -l a . | sort; seq 3 | rg --color never 2
            seq 3 | grep --label x -H 2; seq 2 | sed '1r /dev/stdin' data/a.txt",
        r"LC_ALL=C grep -nP '[\x80-\xff]' README.md data/latin1.txt; LC_ALL=C sed 's/./x/g' README.md",
        "tar cf $TMPDIR/t ./src; tar tf $TMPDIR/t | sort; n=$(printf %0120d 0); ln -s $n empty/$n
            tar cf $TMPDIR/t empty; mkdir o; tar xf $TMPDIR/t -C o",
        "cp data/a.txt a; cp a a.orig; echo new >> a; diff -u a.orig a > $TMPDIR/p; cp a.orig a
            patch < $TMPDIR/p; patch -N < $TMPDIR/p > /dev/null; echo $?; rm -f a.rej",
        "TZ=EST5 touch -t 202001020304 f; stat -c %Y f; seq 3 | xargs -n1 sh -c 'echo $0; exit 128'",
        r#"v=1; [ -v v -a -d src ] && [ ! -v nope -o -e nope ] && ! [ -t 0 ] && [ link.md -ef README.md ] && ! [ -e "" ]"#,
    ]);
}

#[test]
fn the_hosts_utilities_show_names_as_they_were_typed() {
    let test_box = TestBox::new();
    let script = "cd src; wc -l app.py ./app.py ../README.md $PWD/main.rs ../srclink/../data/a.txt nope ../nope 2>&1
        sha256sum $PWD/app.py ../link.md | tee $TMPDIR/sums; sha256sum -c $TMPDIR/sums
        tail -n1 <(echo a) /dev/null $TMPDIR/sums; diff -ru . ../tests; split --verbose -l9 app.py ../empty/
        jq -r input_filename ../package.json; od -N2 /dev/zero; sort app.py/x ../data 2>&1; ls ../empty";
    let ours = test_box.shell(script);
    test_box.bash("rm empty/*");
    let gnu =
        test_box.bash(script).stdout.replace(test_box.path("project").to_str().unwrap(), ROOT);
    // The columns of `wc` are as wide as its files are large.
    let words = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
    assert_eq!(words(&ours.stdout), words(&gnu), "{}", ours.stderr);
    assert_eq!(test_box.bash("ls $TMPDIR -A").stdout, "sums\n", "the copies are removed");
}

#[test]
fn a_hosts_utility_gets_only_the_files_that_are_permitted() {
    let test_box = TestBox::new();
    test_box.bash("echo key > secret; echo kept | tee ro > wo; sha256sum secret > sums; mkdir a b; cp secret a; touch b/secret");
    for command in [
        "sort secret",
        "cat -n secret",
        "jq -nr --rawfile a secret '$a'",
        "dd if=secret",
        "diff -N secret README.md",
        "diff -rN a b",
        "sha256sum --status -c sums",
        "sed p secret",
        "sed -i p wo",
        "sed -i p ro",
        "sed -n 'w ro' README.md",
        "truncate -s 1 wo",
        "sort -o ro README.md",
        "uniq README.md ro",
        "dd if=README.md of=ro",
        "split README.md secret/",
    ] {
        let output = test_box.shell(command);
        assert!(output.status != 0 && output.stdout.is_empty(), "{command}: {output:?}");
        assert!(
            output.stderr.contains("bulkhead: policy denied the secret"),
            "{command}: {output:?}"
        );
        assert!(!output.stderr.contains("No such file"), "{command}: {output:?}");
    }
    assert_eq!(test_box.bash("cat ro wo").stdout, "kept\nkept\n");
    let output = test_box.shell("wc -l ro secret");
    assert_eq!(output.stdout.split_whitespace().collect::<Vec<_>>(), ["1", "ro", "1", "total"]);
    assert!(output.stderr.ends_with("wc: secret: Permission denied\n"), "{output:?}");

    assert_eq!(test_box.shell("sed 'r secret' ro").stdout, "kept\n");

    // `diff` reads neither a file that only one side has, nor one that is excluded.
    let output = test_box.shell("diff -r a empty; diff -r -x secret a b");
    assert_eq!(
        output,
        Output { status: 0, stdout: "Only in a: secret\n".into(), stderr: String::new() }
    );
}

#[test]
fn a_hosts_utility_is_given_no_other_program() {
    let test_box = TestBox::new();
    test_box.bash(r#"echo 'open F, ">$ENV{TMPDIR}/ran"; 1' > $TMPDIR/Hook.pm"#);
    let hooked = "PERL5LIB=$TMPDIR PERL5OPT=-MHook shasum README.md";
    let ours = test_box.shell(hooked);
    assert!(!test_box.path("tmp/ran").exists());
    assert_eq!(ours, test_box.bash(hooked));
    assert!(test_box.path("tmp/ran").exists());
    for command in [
        "sort --compress-program=sh",
        "sort --files0-from=-",
        "split --filter=sh",
        "diff -l src tests",
        "sort --out=o",
        "echo uname | sed e",
        "echo uname | sed 's/u/u/ ie'",
    ] {
        let output = test_box.shell(command);
        assert!(
            output.status == 2 && output.stderr.contains("not supported by the portable engine"),
            "{command}: {output:?}"
        );
    }
}
