//! Parses and checks tasks. A file of tasks has one JSON object on each line.

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::outcome::Outcome;

pub const MAX_LINE_BYTES: usize = 8 << 20;
const MAX_ID_BYTES: usize = 256;
const MAX_STEPS: usize = 256;
const MAX_FILES: usize = 4096;
const MAX_NAME_BYTES: usize = 1024;
/// The limit on a step or a prompt, each of which becomes one argument of a program.
const MAX_TEXT_BYTES: usize = 100_000;
const FORMAT_HINT: &str = r#"write {"id": "a", "steps": ["list", "read:PATH", "run:COMMAND"], "files": {"NAME": "TEXT"}}, or "prompt" in the place of "steps""#;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Task {
    #[serde(skip)]
    pub(crate) line: usize,
    /// The id may be written as a number or left out. `Task::read` turns it into a string.
    #[serde(default)]
    id: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) steps: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) prompt: Option<String>,
    #[serde(default)]
    pub(crate) files: BTreeMap<String, String>,
}

impl Task {
    /// Parses and checks one task. The error is the finished result to report for an invalid
    /// task.
    pub fn read(line: usize, text: &[u8]) -> Result<Self, Box<Outcome>> {
        let parse = || {
            if text.len() > MAX_LINE_BYTES {
                return Err("it is over 8 MiB; put large files in the template".into());
            }
            let text =
                str::from_utf8(text).map_err(|_| "it is not UTF-8; save the file as UTF-8")?;
            if !text.trim_ascii_start().starts_with('{') {
                return Err(format!("it is not a JSON object; {FORMAT_HINT}"));
            }
            let mut task: Self = serde_json::from_str(text).map_err(|error| {
                let cause = error.to_string();
                let cause: String = cause
                    .rsplit_once(" at line ")
                    .map_or(&*cause, |(cause, _)| cause)
                    .chars()
                    .take(200)
                    .collect();
                format!("{cause} at column {}; {FORMAT_HINT}", error.column())
            })?;
            task.line = line;
            task.id = id_of(&task.id, line)
                .ok_or("its id is not a number or a text of 1 to 256 bytes")?
                .into();
            task.check().map(|()| task)
        };
        parse().map_err(|cause: String| {
            let loose = serde_json::from_slice::<Value>(text.get(..MAX_LINE_BYTES).unwrap_or(text))
                .unwrap_or_default();
            let id =
                loose.get("id").and_then(|id| id_of(id, line)).unwrap_or_else(|| default_id(line));
            Outcome::refusal(&id, line, &cause).into()
        })
    }

    pub(crate) fn id(&self) -> &str {
        self.id.as_str().unwrap_or_default()
    }

    fn check(&self) -> Result<(), String> {
        let texts = self.steps.iter().flatten().chain(&self.prompt);
        if self.steps.is_some() == self.prompt.is_some() {
            return Err(format!("it needs either steps or a prompt; {FORMAT_HINT}"));
        } else if texts.clone().count() > MAX_STEPS || self.files.len() > MAX_FILES {
            return Err(format!("it has over {MAX_STEPS} steps or {MAX_FILES} files; split it"));
        } else if texts.clone().any(|text| text.len() > MAX_TEXT_BYTES || text.contains('\0')) {
            return Err(format!(
                "a step or the prompt has a NUL, or over {MAX_TEXT_BYTES} bytes; put the text in `files`"
            ));
        } else if let Some(index) =
            self.steps.iter().flatten().position(|step| command(step).is_none())
        {
            return Err(format!(
                "step {} is not `list`, `list:PATH`, `read:PATH` or `run:COMMAND`",
                index + 1
            ));
        }
        match self.files.keys().find(|name| !stays_inside(name)) {
            Some(name) => {
                let shown: String = name.chars().take(100).collect();
                Err(format!(
                    "{shown:?} is not the name of a file in the project; write a relative path without `..`"
                ))
            }
            None => Ok(()),
        }
    }
}

/// Returns a task or an error for each line that is not blank.
pub fn read_all(text: &[u8]) -> Vec<Result<Task, Box<Outcome>>> {
    let lines = (1..)
        .zip(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).split(|byte| *byte == b'\n'));
    let mut first_lines = HashMap::new();
    let read = |(number, line): (usize, &[u8])| {
        let task = Task::read(number, line.trim_ascii_end())?;
        match *first_lines.entry(task.id().to_owned()).or_insert(number) {
            first if first == number => Ok(task),
            first => Err(Outcome::refusal(
                task.id(),
                number,
                &format!("line {first} has the same id; give each task its own"),
            )
            .into()),
        }
    };
    lines.filter(|(_, line)| !line.trim_ascii().is_empty()).map(read).collect()
}

/// Returns the shell command for a step, or `None` if the step is of no known kind.
pub fn command(step: &str) -> Option<String> {
    let quoted = |path: &str| format!("'{}'", path.replace('\'', r"'\''"));
    match step.split_once(':') {
        None if step == "list" => Some("ls -A".into()),
        Some((_, "")) => None,
        Some(("list", path)) => Some(format!("ls -A -- {}", quoted(path))),
        Some(("read", path)) => Some(format!("cat -- {}", quoted(path))),
        Some(("run", command)) => Some(command.into()),
        _ => None,
    }
}

fn id_of(given: &Value, line: usize) -> Option<String> {
    match given {
        Value::Null => Some(default_id(line)),
        Value::Number(number) => Some(number.to_string()),
        Value::String(text) => (1..=MAX_ID_BYTES).contains(&text.len()).then(|| text.clone()),
        _ => None,
    }
}

fn default_id(line: usize) -> String {
    format!("line-{line}")
}

fn stays_inside(name: &str) -> bool {
    let parts = || Path::new(name).components().filter(|part| *part != Component::CurDir);
    name.len() <= MAX_NAME_BYTES
        && !name.contains('\0')
        && !name.ends_with('/')
        && parts().next().is_some()
        && parts().all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_not_utf8_says_so_and_spares_the_others() {
        let task = r#"{"prompt": "é"}"#;
        let utf16: Vec<_> =
            format!("\u{feff}{task}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for line in [&utf16[..], b"{\"prompt\": \"\xe9\"}"] {
            let mut read = read_all(&[line, b"\r\n", task.as_bytes()].concat()).into_iter();
            let error = read.next().unwrap().err().unwrap().error.unwrap();
            assert_eq!(error, "line 1: it is not UTF-8; save the file as UTF-8");
            assert!(read.next().unwrap().is_ok());
        }
    }

    #[test]
    fn each_line_of_a_damaged_file_is_a_safe_task_or_an_error_with_its_number() {
        let whole = r#"{"id": 7, "steps": ["list", "read:a'b"], "files": {"./a/b.c": "é"}}"#;
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..5000 {
            let mut text = format!("\u{feff}\r\n{whole}\r\n").into_bytes();
            for _ in 0..random.usize(..3) {
                let at = random.usize(5..text.len());
                let piece =
                    random.choice(["..", "/", "../", "\"", "\n", "{", "\\u0000", ""]).unwrap();
                text.splice(at..at + random.usize(..2), piece.bytes());
            }
            for read in read_all(&text) {
                match read {
                    Ok(task) => {
                        assert!(task.files.keys().all(|name| !name.starts_with('/')
                            && name.split('/').all(|part| part != "..")));
                        let sent = serde_json::to_vec(&task).unwrap();
                        assert!(Task::read(1, &sent).is_ok_and(
                            |again| again.id() == task.id() && again.files == task.files
                        ));
                        accepted += 1;
                    }
                    Err(refusal) => assert!(
                        refusal.line >= 2
                            && refusal
                                .error
                                .unwrap()
                                .starts_with(&format!("line {}: ", refusal.line))
                    ),
                }
            }
        }
        assert!((1700..4000).contains(&accepted), "{accepted}");
    }
}
