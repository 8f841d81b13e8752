//! Redirections of compound commands and functions.

use crate::harness::TestBox;
use crate::likeness::assert_alike;

#[test]
fn a_target_is_opened_before_the_body() {
    assert_alike([
        "{ cd src; echo c; } > o; f() { cd ..; pwd > /dev/null; ls docs; }; f > p",
        "for d in src docs; do cd $d; ls; cd ..; done > o; { cd src; echo e >&2; } 2> e",
        "seq 3 > o; { cat o; echo a; } > o; { ls; } > n; (echo b; uname) >> n",
        "false; { echo $?; false; } > o; echo $?; { touch ran; } > no/o; echo $?",
        "f() { { echo $1; [ $1 = 0 ] || f $(($1 - 1)); echo end $1; } > o$1; }; f 2",
        "for i in 1 2; do { echo $i; sleep .1; echo $i; } > o$i & done; wait",
        "set -C; { touch ran; } > README.md; { echo a; } >| Cargo.toml; t='a b'; { touch ran; } > $t",
        "t=/dev/stdout; { echo a; uname; } > $t; t=/dev/null; { echo b; } > $t",
        "set -e; { false && :; } > o; if { false; } > o; then :; fi; echo a; (false) > o; echo b",
        "umask 077; for i in 1 2; do { echo $i; break; } >> o; done; case a in a) echo a;; esac &> p",
    ]);
}

#[test]
fn each_output_of_the_body_finds_its_way() {
    assert_alike([
        "{ echo a; x=$(uname); echo $x | tr a-z A-Z; echo b > p; echo c >&2; pwd | wc -l; } > o 2> e",
        "{ echo a; echo b >&2; { echo c >&2; } 2>&1 | cat; { echo d; } >&2; echo e; } 2>&1 > o",
        "{ echo a >&3; echo b; } 3>&1 > o; { echo c >&3; echo d; } 3> p",
        "f() { echo a; echo b >&2; uname; }; { f; f 2>/dev/null; f | cat; } > o 2>&1; f &>> o",
        "{ cat <<E\na\nE\necho b; } > o; { cat; } <<E > p\nc\nE\n(exec > q; echo d) > r",
        "seq 3 | while read n; do echo $n; uname; done > o; f() { echo a; } > p; f; x=`{ echo b; } > q`",
        "exec &> o; echo a; echo b >&2",
        "x=$(uname); exec > o; false; y=$(echo $?; uname); echo $x $y; seq 3 | sort -r | wc -l; uname",
    ]);
}

#[test]
fn the_body_writes_as_it_runs() {
    assert_alike([
        "(echo a; perl -e '$|=1; print qq(b\\n); sleep 1') > log 2>&1 & sleep .6; cat log; wait",
        "timeout 1 bash -c 'for i in 1 2 3; do echo $i; sleep 5; done > log'",
    ]);
}

#[test]
fn a_denied_target_keeps_the_body_from_running() {
    let test_box = TestBox::new();
    for script in ["{ touch ran; } > ro", "f() { touch ran; }; f >> ro", "(touch ran) 2> ro"] {
        let output = test_box.shell(script);
        assert!(
            output.status == 1 && output.stderr.contains("policy denied"),
            "{script}: {output:?}"
        );
        assert!(!test_box.path("project/ran").exists() && !test_box.path("project/ro").exists());
    }
}

#[test]
fn a_redirected_input_is_read_once() {
    assert_alike([
        "seq 3 > f; { head -n1; cat; } < f; { head -n1 >/dev/null; sort -r; } < f; { cat; cat; } <<< x",
        "f() { read a; cat; echo $a; cat; }; seq 3 | f; f < data/a.txt; f < <(seq 2); f <<E\na\nb\nE",
        "seq 3 | { { cat; } < data/a.txt; for i in 1; do { uname; continue; } < README.md; done; cat; }",
        "f() { while read l; do uname; return 3; done < data/a.txt; }; seq 2 | { f; echo $?; cat; }",
        "eval 'seq 3 > f; { head -1; echo -; cat; } < f; cat' < /dev/null; { cat; } < no; echo $?",
        "exec < data/a.txt; { cat; } <<< x; read l; echo $l",
        "while read -r l; do echo \"$l\" | wc -c; done < data/latin1.txt; t=/dev/stdin; seq 2 | { cat; } < $t",
    ]);
}

#[test]
fn joined_outputs_keep_their_order() {
    let both = r#"perl -e '$|=1; for (1..50) { print "o$_\n"; print STDERR "e$_\n" }'"#;
    let forms =
        ["@ >o 2>&1; @ &>p; @ 2>&1 | cat; @ |& cat", "{ @; } >o 2>&1; (@) 2>&1; echo $(@ 2>&1)"];
    assert_alike(forms.map(|form| form.replace('@', both)).iter().map(String::as_str));
    assert_alike([
        "echo 'f() { echo a; echo b >&2; }' > s; . ./s; f > o 2>&1; f 2>&1 | cat; f &> p",
        "e=echo; $e a > o 2>&1; $e b 2>&1; scripts/build.sh > p 2>&1",
    ]);
}

#[test]
fn more_files_stay_open_than_one_connection_may_hold() {
    assert_alike([
        "for i in {1..100}; do exec {f}>o$i; all+=($f); done; echo a >&$all; echo b >&$f; cat o1 o100",
    ]);
}
