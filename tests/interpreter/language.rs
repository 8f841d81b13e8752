//! The shell's language gives what GNU bash gives, or is refused.

use crate::harness::{TestBox, difference_in};

/// The files that each script starts with.
const TREE: &str = r"mkdir d; printf '1\n2\n3\n' > in; printf 'a b\nc\n' > d/a.txt";

/// Returns a fixture's lines, in which `⏎` stands for a line break and `⇥` for a tab.
fn scripts(fixture: &str) -> Vec<String> {
    let lines = fixture.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.replace('⏎', "\n").replace('⇥', "\t")).collect()
}

fn assert_alike(scripts: impl IntoIterator<Item = String>) {
    // Elsewhere the host's bash and utilities are not GNU's.
    if cfg!(target_os = "linux") {
        let differences: Vec<_> =
            scripts.into_iter().filter_map(|script| difference_in(TREE, &script)).collect();
        assert!(differences.is_empty(), "{}\n{} differ", differences.join("\n"), differences.len());
    }
}

#[test]
fn the_written_cases_match() {
    assert_alike(scripts(include_str!("../fixtures/shell-language.txt")));
}

#[test]
fn what_cannot_be_made_right_stops_the_script_and_says_what_to_write() {
    for script in scripts(include_str!("../fixtures/shell-refusals.txt")) {
        let test_box = TestBox::with_tree(TREE);
        let output = test_box.shell(&format!("{{ {script}\ntouch ran; }} 2>/dev/null"));
        let advice = output.stderr.split_once("is not supported by the portable engine. ");
        assert!(
            output.status == 2 && advice.is_some_and(|(_, it)| it.len() > 9),
            "{script}: {output:?}"
        );
        assert!(output.stdout.is_empty() && !test_box.path("project/ran").exists(), "{script}");
    }
}

/// `E2E_SCRIPTS` and `E2E_SEED` give more scripts, and others.
#[test]
fn generated_redirections_match() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |it| it.parse().unwrap());
    let mut generator = Generator(fastrand::Rng::with_seed(setting("E2E_SEED", 1)));
    assert_alike((0..setting("E2E_SCRIPTS", 40)).map(|_| generator.script()));
}

/// Makes scripts whose result does not depend on timing, or on the wording of an error.
struct Generator(fastrand::Rng);

impl Generator {
    fn pick(&mut self, choices: &[&str]) -> String {
        self.0.choice(choices).unwrap().to_string()
    }

    fn script(&mut self) -> String {
        let start = self.pick(&["", "", "set -e", "exec <in", "exec >top", "set -o pipefail"]);
        let (first, second) = (self.command(2), self.command(2));
        format!("exec 3>three 4<in; {start}\n{first}\necho $?\n{second}\necho $? $v; cat <&4")
    }

    fn redirections(&mut self) -> String {
        #[rustfmt::skip]
        let choices = [
            ">a", ">b", ">>a", "2>b", "2>>a", "&>a", "&>>b", ">|b", "2>&1", ">&2", ">&3", "2>&3", "3>&1",
            "3>&2", "3>c", "<in", "<d/a.txt", "<&4", "4<&0", "4<d/a.txt", "<<<word", "</dev/null",
            ">/dev/null", "2>/dev/null", "< <(echo p; echo q)", ">\"$(echo c)\"",
        ];
        let mut text: String =
            (0..self.0.usize(..4)).map(|_| format!(" {}", self.pick(&choices))).collect();
        if self.0.u8(..20) == 0 {
            text += " 2>/dev/null <nope";
        }
        text
    }

    fn command(&mut self, depth: usize) -> String {
        let redirections = self.redirections();
        if depth == 0 || self.0.u8(..5) == 0 {
            #[rustfmt::skip]
            let simple = self.pick(&[
                "echo e", "printf p", "cat", "sort -r", "wc -l", "read v", "false", "uname", ":",
                "mapfile v", "v=$(cat)", "echo \"[$(cat)]\"", "sh -c 'echo o; echo r >&2'", "declare -p HOME",
            ]);
            return simple + &redirections;
        }
        #[rustfmt::skip]
        let frame = self.pick(&[
            "{ A; B; }R", "( A; B )R", "{ A\nB\n}R", "if A; then B; fi R", "for i in 1 2; do A; done R",
            "while :; do A; break; done R", "case x in x) A;; esac R", "fD() { A; B; return; }; fD R",
            "fD() { A; }R; fD", "{ v=$( A; B ); }R", "{ { echo i; echo j; } | { A; cat >/dev/null; }; }R",
            "{ { A; } | { v=$(cat); echo \"$v\"; }; }R", "{ A && B; }R", "{ { A; } </dev/null & wait; }R",
            "( exec R; A )", "{ A\nB\n}R <<ED\nh\nk\nED\n:", "fD() { A; }; eval 'fD R'",
        ]);
        let fill = |letter| match letter {
            'A' | 'B' => self.command(depth - 1),
            'D' => depth.to_string(),
            'R' => redirections.clone(),
            other => other.to_string(),
        };
        frame.chars().map(fill).collect()
    }
}
