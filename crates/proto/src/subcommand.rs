//! Finds `input.subcommand`: the first word after a program's global options.

/// The global options that take the next word as their value. docs/policy.md names the programs.
#[rustfmt::skip]
fn options_with_values(program: &str) -> &'static [&'static str] {
    match program {
        "aws" => &[
            "--ca-bundle", "--cli-binary-format", "--cli-connect-timeout", "--cli-read-timeout", "--color",
            "--endpoint-url", "--output", "--profile", "--query", "--region",
        ],
        "cargo" => &["-C", "-Z", "--color", "--config", "--explain"],
        "docker" => &[
            "-H", "-c", "-l", "--config", "--context", "--host", "--log-level", "--tlscacert", "--tlscert",
            "--tlskey",
        ],
        "gh" => &["-R", "--hostname", "--repo"],
        "git" => &[
            "-C", "-c", "--attr-source", "--config-env", "--git-dir", "--namespace", "--shallow-file",
            "--super-prefix", "--work-tree",
        ],
        "go" => &["-C"],
        "kubectl" => &[
            "-f", "-k", "-l", "-n", "-o", "-s", "-v", "--filename", "--kustomize", "--output", "--selector",
            "--as", "--as-group", "--as-uid", "--cache-dir", "--certificate-authority",
            "--client-certificate", "--client-key", "--cluster", "--context", "--kubeconfig", "--kuberc",
            "--log-flush-frequency", "--namespace", "--password", "--profile", "--profile-output",
            "--request-timeout", "--server", "--tls-server-name", "--token", "--user", "--username", "--v",
            "--vmodule",
        ],
        "make" | "gmake" => &[
            "-C", "-E", "-I", "-W", "-f", "-o", "--assume-new", "--assume-old", "--directory", "--eval",
            "--file", "--include-dir", "--makefile", "--new-file", "--old-file", "--what-if",
        ],
        "npm" => &[
            "-C", "-w", "--access", "--cache", "--cafile", "--globalconfig", "--https-proxy", "--include",
            "--location", "--loglevel", "--logs-dir", "--node-options", "--omit", "--otp", "--prefix",
            "--proxy", "--registry", "--scope", "--script-shell", "--tag", "--userconfig", "--workspace",
        ],
        "pip" => &[
            "--cache-dir", "--cert", "--client-cert", "--default-timeout", "--exists-action",
            "--keyring-provider", "--local-log", "--log", "--log-file", "--proxy", "--python",
            "--resume-retries", "--retries", "--timeout", "--trusted-host", "--use-deprecated",
            "--use-feature",
        ],
        _ => &[],
    }
}

/// Returns the subcommand in `args`. `argv0` is as the caller gave it.
pub fn find<'a>(program: &str, argv0: &'a str, args: &'a [String]) -> Option<&'a str> {
    // Git is also installed as `git-push` and so on, and goes by the name that it is called by.
    let is_git = program == "git" || program.starts_with("git-");
    if is_git
        && let Some(word) = argv0.rsplit('/').next().and_then(|name| name.strip_prefix("git-"))
    {
        return Some(word);
    }
    let program = if is_git {
        "git"
    } else {
        program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
    };
    let is_make = matches!(program, "make" | "gmake");
    let options = options_with_values(program);
    let mut words = args.iter().map(String::as_str).peekable();
    while let Some(word) = words.next() {
        if word == "--" {
            return words.find(|word| !(is_make && word.contains('=')));
        } else if word.starts_with('-') && word != "-" {
            // Make's number of jobs, and its load, may be left out.
            let is_count = is_make
                && (word.ends_with(['j', 'l']) && !word.starts_with("--")
                    || ["--jobs", "--load-average", "--max-load"].contains(&word));
            // npm lets a switch be followed by its value.
            let is_optional_value = |next: &&str| {
                is_count && next.parse::<f64>().is_ok()
                    || program == "npm" && matches!(*next, "true" | "false")
            };
            let takes_next =
                takes_a_value(word, options, matches!(program, "aws" | "make" | "gmake" | "pip"));
            words.next_if(|next| takes_next || is_optional_value(next));
        } else if !(is_make && word.contains('=') || program == "cargo" && word.starts_with('+')) {
            return Some(word);
        }
    }
    None
}

/// Whether the program's global options are listed here, so that its subcommand can be relied on.
pub fn is_known_for(program: &str) -> bool {
    !options_with_values(program).is_empty()
}

fn takes_a_value(word: &str, options: &[&str], may_abbreviate: bool) -> bool {
    if word.starts_with("--") {
        return options
            .iter()
            .any(|option| *option == word || may_abbreviate && option.starts_with(word));
    }
    // In a cluster such as `-sC`, the first letter that takes a value takes all that follows it.
    let mut letters = word.chars().skip(1);
    let takes_one = |letter: char| options.iter().any(|option| option.chars().eq(['-', letter]));
    letters.any(takes_one) && letters.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(line: &str) -> Option<String> {
        let words: Vec<String> = line.split(' ').map(String::from).collect();
        find(&words[0], &words[0], &words[1..]).map(String::from)
    }

    #[test]
    fn global_options_and_their_values_are_passed_over() {
        for line in [
            "git push origin",
            "git -C . -c a=b --no-pager --git-dir=.git --work-tree status push",
            "git -C push push",
            "git-push origin",
            "cargo +nightly -v --config a=b -Zfoo --color never push",
            "make -j 4 -sC test -Cx -f test A=b --dir test push",
            "make -j push",
            "make -- A=b push",
            "npm --registry r -w test --json true push",
            "pip3.11 --proxy p --time 5 -q push",
            "go -C test push",
            "docker -H h --context=c -D push",
            "kubectl -n test --context c push",
            "gh -R a/b push",
            "aws --profile p --debug --reg r push",
            "other -x push",
        ] {
            assert_eq!(of(line).as_deref(), Some("push"), "{line}");
        }
        for line in ["git", "git --version", "git -C push", "make A=push"] {
            assert_eq!(of(line), None, "{line}");
        }
    }

    #[test]
    fn git_goes_by_the_name_that_it_is_called_by() {
        let args = ["status".to_string()];
        assert_eq!(find("git", "x/git-push", &args), Some("push"));
        assert_eq!(find("git-push", "git", &args), Some("status"));
        assert_eq!(find("make", "git-push", &args), Some("status"));
    }

    #[test]
    fn real_git_and_make_run_the_word_that_is_found() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("Makefile"), "one two:\n\t@echo $@\n").unwrap();
        let aliases = ["-c alias.one=!echo\tone", "-c alias.two=!echo\ttwo"].join(" ");
        let git =
            ["-C .", "-c one.two=3", "--no-pager", "--namespace one", "--namespace=two", "-P"];
        let make = [
            "-C .",
            "-sC .",
            "-C.",
            "-j 2",
            "-j",
            "-k",
            "A=two",
            "-I two",
            "--old-file zero",
            "--dir .",
            "-f Makefile",
        ];
        let mut random = fastrand::Rng::with_seed(2);
        for (start, options) in
            [(format!("git {aliases}"), git.as_slice()), ("make -s".into(), &make)]
        {
            for _ in 0..40 {
                let chosen: Vec<_> = (0..random.usize(1..4))
                    .map(|_| options[random.usize(..options.len())])
                    .collect();
                let line =
                    format!("{start} {} {}", chosen.join(" "), ["one", "two"][random.usize(..2)]);
                let mut words = line.split(' ');
                let mut command = std::process::Command::new(words.next().unwrap());
                let ran = command
                    .args(words)
                    .current_dir(folder.path())
                    .env_remove("MAKEFLAGS")
                    .output()
                    .unwrap();
                assert_eq!(
                    of(&line).as_deref(),
                    Some(String::from_utf8_lossy(&ran.stdout).trim()),
                    "{line}"
                );
            }
        }
    }
}
