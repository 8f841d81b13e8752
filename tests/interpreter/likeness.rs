//! The interpreter gives the same output, status and files as GNU bash and GNU's utilities.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::harness::{TestBox, difference};

pub fn assert_alike<'a>(scripts: impl IntoIterator<Item = &'a str>) {
    // Elsewhere the host's bash and utilities are not GNU's.
    if cfg!(target_os = "linux") {
        let differences: Vec<String> = scripts.into_iter().filter_map(difference).collect();
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    }
}

#[test]
fn the_corpus_matches() {
    let corpus = include_str!("../../tests/fixtures/shell-commands.json");
    let corpus: Vec<serde_json::Value> = serde_json::from_str(corpus).unwrap();
    assert_alike(corpus.iter().map(|case| case["command"].as_str().unwrap()));
}

#[test]
fn each_test_of_a_file_is_made_in_double_brackets_too() {
    assert_alike([
        r#"touch f 'a b' x; chmod +x x; ln -s f l; for n in f 'a b' x l src none; do for o in L h p S b u x r e; do
            eval "[[ -$o \$n ]]"; echo -n $?; done; echo; done"#,
        r#"a=-rn; [[ -L "./${a%%/*}" || -e "./${a%%/*}" ]]; echo $?; [[ ! -L none && ( -h none || -x src ) ]]; echo $?"#,
        r#"set -f; a=-L; [[ $a == -L ]] && echo same; [[ -o noglob ]] && echo on; [[ -o nounset ]] || echo off"#,
    ]);
}

#[test]
fn bytes_survive() {
    assert_alike([
        r#"x=$(cat data/latin1.txt); echo "$x"; while read -r l; do echo "$l"; done < data/latin1.txt"#,
        r#"x=$(printf '\xe9\303\251'); echo "$x" $'\xff' "$(echo -e '\xe9')" > o; perl -e 'print @ARGV' $x"#,
        r"touch $(head -c4 data/latin1.txt); ls caf*; find . -name 'caf*'; cp caf* src",
        r"printf '\xf4\x8f\xbf\xa9\xe9\r\nb\xff' > f; for c in sort uniq tac nl 'tee o' 'cut -b1-5' \
            'cut -f1' 'awk 1' 'sed p' 'grep -a ^' 'tail -n2' 'cat -n' 'paste -' 'tr b c' 'fold -w99' \
            expand base32 sha1sum cksum 'od -c' 'dd status=none' 'split -l 1'; do $c < f; done
            install -m 644 f g; truncate -s 6 g",
        "head -c 200000 /dev/urandom > $TMPDIR/r; cat $TMPDIR/r | gzip | gunzip | cat > r; cmp r $TMPDIR/r; rm r",
    ]);
}

#[test]
fn a_pipe_reaches_each_command_that_shares_it() {
    assert_alike([
        r#"walk() { ls $1 | while read n; do echo $1/$n; uname; [ -d $1/$n ] && walk $1/$n; done; }; walk src"#,
        r#"ls data | grep "$(basename /x/csv)"; cat data/a.txt | { read a; sort -r; }"#,
        "seq 3 | for i in 1 2; do read x; uname; echo $x; done; seq 3 | (cat; cat)",
        r#"f() { head -1; }; grep() { command grep -n "$@"; }; seq 5 | grep . | f; seq 2 | bash -c cat"#,
        "yes | perl -ne 'print; exit'; perl -e 'print qq(y\\n) while 1' | head -1; echo ${PIPESTATUS[@]}",
        "yes | python3 -c 'for line in open(0): print(line)' 2>/dev/null | head -1",
        "cat <(echo a); comm <(seq 2) <(seq 3); echo b | tee >(cat > o); sleep .1",
        "source /dev/null && shopt -u extglob 2>/dev/null || true && eval 'ls src | while read f; \
            do uname; done; rg -l TODO | sort; cd src' < /dev/null && pwd -P >| $TMPDIR/d; ls",
    ]);
}

#[test]
fn what_is_written_here_matches() {
    assert_alike([
        "cp -r src/. o; cp -a src p; mv p $TMPDIR; mv $TMPDIR/p q; ln README.md h; echo x >> h; \
            cp -n h Cargo.toml; rm -r src; mkdir -m 700 -p a/b; ls -F; stat -c %Y q/app.py",
        "chmod -R go-r src; chmod -x scripts/*; chmod a+X,g=u data/*; umask 077; chmod +x link.md; echo > n",
        "tar czf $TMPDIR/t src scripts link.md; tar xf $TMPDIR/t -C empty; gzip scripts/*; gunzip scripts/*",
        "cp -r src s; sed -i '1d;$d' s/main.rs; printf 'a\\r\\nb' > s/n; diff -ruN src s > $TMPDIR/p; \
            grep -v '^[-+][-+][-+]' $TMPDIR/p; patch -d src -p1 < $TMPDIR/p; diff data/[ab].txt",
        "realpath --relative-to=. link.md srclink/../docs nope; readlink README.md",
        r#"echo nope docs | xargs -n1 ls; echo $?; echo "'a b' c" | xargs -I{} echo [{}]; seq 4 | xargs -L2"#,
        r"tr -cd '\12\40-\176' < README.md; echo 'a  b-C' | tr -s ' [:upper:]' '_[:lower:]'",
        "timeout .2 perl -e 'sleep 9'; echo $?; timeout .2 sh -c 'while :; do :; done'; echo $?",
        "command -v perl cd nope; type -t perl cd ls; which perl nope; f() { exec uname; }; f; echo no",
        "f() { echo $SHLVL; }; export -f f; echo x | xargs bash -c 'f > /dev/null && echo ran'",
        r"printf 'read x\nhi\nif :\nthen cat <<E\n$x\nE\nfi\nfalse\necho $?\nset -e\nfalse && :\nexit 4\n' | bash",
        r#"python3 -c 'import os, shutil; shutil.copytree("scripts", "s"); os.chmod("link.md", 0o600)'"#,
    ]);
}

#[test]
fn streams_are_live_and_input_is_not_awaited() {
    let test_box = TestBox::new();
    let script = "ls docs; read a; echo $a; cat | grep . | { read b; echo $b; }";
    let python = "print('guide.md', flush=True)\nwhile True: print(input(), flush=True)";
    for (name, args, lines) in [
        ("bash", &["-c", script][..], ["1", "2"]),
        ("python3", &["-c", python], ["1", "2"]),
        ("bash", &["-c", "ls docs; exec sh"], ["echo 1", "echo 2"]),
    ] {
        let mut command = test_box.interpreter(name);
        let mut child =
            command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(output.next().unwrap(), "guide.md");
        for line in lines {
            writeln!(child.stdin.as_ref().unwrap(), "{line}").unwrap();
            assert_eq!(output.next().unwrap(), line.trim_start_matches("echo "));
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
}

#[test]
fn sed_reads_the_escapes_in_added_text() {
    assert_alike([
        r"sed -i '1i import os\nimport sys' src/app.py; sed -i '$a\\tindented' README.md",
        r"seq 3 | sed '/2/a\    x = 1\n    y = 2'; seq 2 | sed -ne '1{c a\tb\\n\q\x41\o101\xe9' -e '};p'",
        r"seq 2 | sed -e '1a\' -e '\ta' -e 's/[/a]\n/i\n/;y/2/a/;\,a,!b a' -e 's,a,\ta,;:a'",
        r"printf '1i a\\tb\n$a\\\n  c\\\nd\n' > s; seq 2 | sed -E -f s; seq 2 | sed --expression='1c x\n' -s -",
        r"seq 2 > f; sed -i.bak -n -- '1p' f; sed '$a\' f; sed -z 's/\n/,/' f",
    ]);
}

#[test]
fn sed_takes_an_empty_suffix_as_on_bsd() {
    let output = TestBox::new()
        .shell("echo hi > f; sed -i '' s/hi/ho/ f; sed -Ei '' -e 's/o+/a/' f; cat f*");
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("ha\n", ""));
}

#[test]
fn an_argument_stays_an_argument() {
    assert_alike([
        "mkdir -p \\\n sh \\\n bash; for s in \\\n bash sh; do echo $s; done; printf '%s\\n' \\\n exec foo",
        "echo Please do sh stuff > o; if ! case sh in a|sh) true;; esac; then :; fi; echo { sh }",
        "case a in a) X=1 sh -c 'echo $X';; esac; a=(\n sh\n bash\n); echo ${a[@]}",
    ]);
}

#[test]
fn functions_and_traps_are_listed_as_they_were_typed() {
    assert_alike([
        "trap -p; trap 'echo a' EXIT; trap; trap -p EXIT > o; type nope 2>/dev/null; echo $?",
        "f() { seq 2 | while read a; do sh -c uname; done > o; }; declare -f > s; type f | grep -c bulk
            grep -c bulk s; unset -f f; . ./s; f; rm s; declare -f g; echo $?",
    ]);
}
