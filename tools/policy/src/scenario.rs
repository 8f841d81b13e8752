//! The format of a file of scenarios. Each line is split into words as a shell would.

use std::time::Duration;

use super::request_text::suggest;
use super::simulator::Expectation;

/// The verdicts that a command can get. The others are ordinary words there, as in `gh pr review`.
const OF_COMMANDS: [Expectation; 4] =
    [Expectation::Permit, Expectation::Shadow, Expectation::Ask, Expectation::Deny];

const MAX_TIMES: u32 = 1_000_000;
const LONGEST_WAIT: Duration = Duration::from_secs(366 * 24 * 60 * 60);

#[derive(Default)]
pub struct File {
    pub config: Option<String>,
    pub policies: Vec<String>,
    pub scenarios: Vec<Scenario>,
}

pub struct Scenario {
    pub name: String,
    /// Each with the number of its line.
    pub steps: Vec<(usize, Step)>,
}

pub enum Step {
    Wait(Duration),
    /// A sticky rule's id.
    Reset(String),
    Request {
        times: u32,
        words: Vec<String>,
        verdict: Expectation,
        rules: Vec<String>,
    },
}

/// An error has the number of its line.
pub fn parse(text: &str) -> Result<File, (usize, String)> {
    let mut file = File::default();
    let mut begun_at = 1;
    let is_hollow = |file: &File| {
        file.scenarios.last().is_none_or(|last| {
            last.steps.iter().all(|(_, step)| !matches!(step, Step::Request { .. }))
        })
    };
    let hollow = |line| {
        (line, "there is no request to test; write `scenario NAME`, and then a line such as `read .env => deny`".into())
    };
    for (number, line) in (1..).zip(text.lines()) {
        if line.trim_end().contains('\r') {
            return Err((
                number,
                "its lines end in a carriage return alone; save the file with LF or CRLF".into(),
            ));
        }
        // A name is prose, and may have an apostrophe.
        let (first, rest) =
            line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        if first.trim_end_matches(':') == "scenario" {
            if !file.scenarios.is_empty() && is_hollow(&file) {
                return Err(hollow(begun_at));
            }
            begun_at = number;
            file.scenarios.push(Scenario { name: rest.trim().into(), steps: Vec::new() });
            continue;
        }
        let words = shlex::split(line).ok_or((number, "a quote is not closed".into()))?;
        let Some((first, rest)) = words.split_first() else { continue };
        match (first.as_str(), rest, file.scenarios.last_mut()) {
            ("config", [path], None) if file.config.is_none() => file.config = Some(path.clone()),
            ("policy", [_, ..], None) => file.policies.extend_from_slice(rest),
            ("config" | "policy", ..) => {
                return Err((
                    number,
                    "write one `config FILE`, and `policy FILE…`, before the first scenario".into(),
                ));
            }
            (.., Some(scenario)) => {
                scenario.steps.push((number, step(&words).map_err(|cause| (number, cause))?))
            }
            (.., None) => {
                return Err((
                    number,
                    "this is outside any scenario; write `scenario NAME` above it".into(),
                ));
            }
        }
    }
    if is_hollow(&file) { Err(hollow(begun_at)) } else { Ok(file) }
}

fn step(words: &[String]) -> Result<Step, String> {
    let (times, words) = match words {
        [wait, time @ ..] if wait == "wait" => {
            let time = humantime::parse_duration(&time.join(" "))
                .ok()
                .filter(|time| *time <= LONGEST_WAIT);
            return time
                .map(Step::Wait)
                .ok_or("`wait` takes a time of up to a year, such as 16m".into());
        }
        [reset, rule] if reset == "reset" => return Ok(Step::Reset(rule.clone())),
        [reset, ..] if reset == "reset" => return Err("`reset` takes the id of one rule".into()),
        [count, times, rest @ ..] if times == "times" => {
            let count = count.parse().ok().filter(|count| (1..=MAX_TIMES).contains(count));
            (count.ok_or(format!("write a number from 1 to {MAX_TIMES} before `times`"))?, rest)
        }
        _ => (1, words),
    };
    let Some(arrow) = words.iter().rposition(|word| word == "=>") else {
        // If the `=>` were forgotten, these words would be a command's arguments, and the step
        // would expect a permit.
        let is_verdict =
            |word: &str| Expectation::ALL.iter().any(|verdict| word.ends_with(verdict.name()));
        let is_arrow =
            |word: &String| word.contains("=>") && (is_verdict(word) || word.ends_with("=>"));
        if words.iter().any(is_arrow) {
            return Err("write `=>`, with a space on each side, before the verdict".into());
        } else if let Some(word) =
            words.iter().find(|word| OF_COMMANDS.iter().any(|it| it.name() == *word))
        {
            return Err(format!(
                "write `=>`, with a space on each side, before the verdict; if `{word}` is an argument, end the line with `=> permit`"
            ));
        }
        return Ok(Step::Request {
            times,
            words: words.into(),
            verdict: Expectation::Permit,
            rules: Vec::new(),
        });
    };
    let (words, expected) = words.split_at(arrow);
    let (name, rules) =
        expected.get(1..).and_then(<[String]>::split_first).ok_or("a verdict must follow `=>`")?;
    let verdict = Expectation::ALL.into_iter().find(|verdict| verdict.name() == name);
    let verdict = verdict.ok_or_else(|| {
        format!(
            "`{name}` is no verdict; {}",
            suggest(name, &Expectation::ALL.map(Expectation::name))
        )
    })?;
    Ok(Step::Request { times, words: words.into(), verdict, rules: rules.into() })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::request_text::Scene;
    use crate::words;
    use bulkhead_policy::quoting::quote;
    use bulkhead_policy::request::describe;
    use bulkhead_policy::vocabulary::Vocabulary;

    const WORDS: [&str; 24] = [
        "read",
        "move",
        "run",
        "python",
        "-c",
        "GET",
        "connect",
        "a.test:8/é",
        "with",
        "status=1",
        "cwd=..",
        "=>",
        "deny",
        "2",
        "times",
        "wait",
        "1h",
        "scenario",
        "'",
        "#",
        "~/a b",
        "..",
        "\\",
        "\n",
    ];

    fn words(random: &mut fastrand::Rng) -> Vec<&'static str> {
        (0..random.usize(1..6)).map(|_| random.choice(WORDS).unwrap()).collect()
    }

    #[test]
    fn quoted_words_are_read_back_with_their_count_and_verdict() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let written: Vec<_> =
                ["run"].into_iter().chain(words(&mut random)).filter(|it| *it != "\n").collect();
            let count = random.u32(1..99);
            let expected = random.choice(Expectation::ALL).unwrap();
            let quoted: Vec<_> = written.iter().map(|word| quote(word)).collect();
            let text = format!(
                "scenario a\r\n{count} times {} => {} r # why",
                quoted.join(" "),
                expected.name()
            );
            let file = parse(&text).unwrap();
            let [(2, Step::Request { times, words, verdict, rules })] =
                &file.scenarios[0].steps[..]
            else {
                panic!("{text}")
            };
            assert!(
                *times == count && *words == written && *verdict == expected && *rules == ["r"],
                "{text}"
            );
        }
    }

    #[test]
    fn any_line_is_refused_by_its_number_or_gives_requests_that_can_be_put_in_words() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut read = 0;
        let vocabulary = Vocabulary::new("/home/a", &[], &[]).unwrap();
        let scene =
            Scene { vocabulary: &vocabulary, workspace: Path::new("/home/a/p"), is_real: false };
        for _ in 0..5000 {
            let text = format!("scenario a\n{}", words(&mut random).join(" "));
            let file = parse(&text).unwrap_or_else(|(line, _)| {
                assert!((1..=text.lines().count()).contains(&line), "{text}");
                File::default()
            });
            for (_, step) in file.scenarios.iter().flat_map(|scenario| &scenario.steps) {
                let Step::Request { words, .. } = step else { continue };
                for ask in scene.read(words).iter().flat_map(|it| it.turns.iter().flatten()) {
                    let subject = describe(ask, &vocabulary.home, |_| true).unwrap();
                    assert!(!words::of(ask, &subject).is_empty(), "{text}");
                    read += 1;
                }
            }
        }
        assert!(read > 300, "{read}");
    }
}
