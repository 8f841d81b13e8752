//! Parses bash's command line.

const SET_LETTERS: &str = "abefhkmuvxBCEHPT";
#[rustfmt::skip]
const SET_NAMES: &[&str] = &[
    "allexport", "braceexpand", "emacs", "errexit", "errtrace", "functrace", "hashall", "histexpand",
    "history", "ignoreeof", "interactive-comments", "keyword", "monitor", "noclobber", "noglob",
    "nolog", "notify", "nounset", "physical", "pipefail", "posix", "verbose", "vi", "xtrace",
];

#[derive(Debug, Default, PartialEq)]
pub enum Source {
    Command(String),
    File(String),
    #[default]
    Input,
    Version,
}

#[derive(Debug, Default, PartialEq)]
pub struct Invocation {
    pub source: Source,
    pub name: String,
    pub args: Vec<String>,
    /// Commands that set the options, each ending in `; `. They hold no word of the caller's that
    /// could need quotes.
    pub settings: String,
    pub is_interactive: bool,
    pub only_checks: bool,
}

impl Invocation {
    /// No start-up file is ever read, so the options that choose among them change nothing. An
    /// error names what is not supported.
    pub fn parse(name: &str, args: &[String]) -> Result<Self, String> {
        let mut parsed = Self { name: name.to_owned(), ..Self::default() };
        let mut has_command = false;
        let mut reads_input = false;
        let mut words = args.iter().peekable();
        while let Some(word) = words.next_if(|word| word.starts_with(['-', '+'])) {
            match word.as_str() {
                "-" | "--" => break,
                "--version" => return Ok(Self { source: Source::Version, ..parsed }),
                "--login" | "--noediting" | "--noprofile" | "--norc" => continue,
                "--posix" => parsed.settings += "set -o posix; ",
                "--verbose" => parsed.settings += "set -v; ",
                long if long.starts_with("--") => return Err(format!("the option {long}")),
                _ => {
                    let (sign, letters) = word.split_at(1);
                    for letter in letters.chars() {
                        match letter {
                            'c' => has_command = true,
                            's' => reads_input = true,
                            'i' => parsed.is_interactive = sign == "-",
                            'n' => parsed.only_checks = sign == "-",
                            'l' => {}
                            'o' | 'O' => {
                                let option = words.next().map_or("", String::as_str);
                                parsed.settings += &named_setting(sign, letter, option)?;
                            }
                            _ if SET_LETTERS.contains(letter) => {
                                parsed.settings += &format!("set {sign}{letter}; ");
                            }
                            _ => return Err(format!("the option {sign}{letter}")),
                        }
                    }
                }
            }
        }
        if has_command {
            parsed.source = Source::Command(words.next().ok_or("-c without a command")?.clone());
            parsed.name = words.next().map_or(parsed.name, String::clone);
        } else if let Some(file) = words.next_if(|_| !reads_input) {
            parsed.source = Source::File(file.clone());
            parsed.name.clone_from(file);
        }
        parsed.args = words.cloned().collect();
        Ok(parsed)
    }
}

fn named_setting(sign: &str, letter: char, option: &str) -> Result<String, String> {
    let is_plain = option.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    match (letter, sign) {
        ('o', _) if SET_NAMES.contains(&option) => Ok(format!("set {sign}o {option}; ")),
        ('O', "-") if is_plain && !option.is_empty() => {
            Ok(format!("shopt -s {option} || exit 2; "))
        }
        ('O', _) if is_plain && !option.is_empty() => Ok(format!("shopt -u {option} || exit 2; ")),
        _ => Err(format!("the option {sign}{letter} {option}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &[&str]) -> Result<Invocation, String> {
        Invocation::parse("bash", &line.iter().map(|word| word.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn the_command_is_the_first_operand_wherever_the_options_stand() {
        let mut random = fastrand::Rng::with_seed(3);
        let options: [&[&str]; 6] =
            [&["-l"], &["-eu"], &["-o", "pipefail"], &["--norc"], &["+x"], &["-euo", "posix"]];
        for _ in 0..2000 {
            let mut line: Vec<&[&str]> = options.into_iter().filter(|_| random.bool()).collect();
            line.push(if random.bool() { &["-c"] } else { &["-lc"] });
            random.shuffle(&mut line);
            let parsed = parse(&[&line.concat()[..], &["ls", "name", "-x"]].concat()).unwrap();
            assert_eq!(parsed.source, Source::Command("ls".into()));
            assert_eq!((parsed.name.as_str(), &parsed.args[..]), ("name", &["-x".to_owned()][..]));
        }
    }

    #[test]
    fn no_word_of_the_callers_becomes_a_command() {
        let mut random = fastrand::Rng::with_seed(4);
        let words = ["-o", "-O", "+", "-é", "-$", "a;$(b)", "", "--", "-c", "-s", "--rcfile", "+O"];
        for _ in 0..5000 {
            let line: Vec<_> = (0..random.usize(..5)).flat_map(|_| random.choice(words)).collect();
            assert!(!parse(&line).is_ok_and(|parsed| parsed.settings.contains('$')), "{line:?}");
        }
    }
}
