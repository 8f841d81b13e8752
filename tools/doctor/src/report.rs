//! What the doctor prints: a line for each check, then each fix once, then the verdict.

use bulkhead_proto::text::printable;
use serde_json::json;

use super::check::{Check, Fix, Status};
use bulkhead_launcher::style::{Palette, Style};

const ADVICE_COLUMNS: usize = 78;

pub(super) fn text(checks: &[Check], can_start: bool, palette: Palette) -> String {
    let mut lines = Vec::new();
    for Check { name, status, finding, .. } in checks {
        let (word, style) = describe(*status);
        let status = palette.paint(style, &format!("{word:7}"));
        lines.push(format!("{status}  {name:10}  {}", printable(finding)));
    }
    for (fix, names) in distinct_fixes(checks) {
        lines.push(palette.paint(Style::Bold, &format!("\nTo fix {}:", names.join(" and "))));
        let advice = fix.advice.lines().flat_map(|line| wrap(&printable(line)));
        lines.extend(advice.map(|line| format!("  {line}")));
        lines.extend((!fix.commands.is_empty()).then(String::new));
        let commands = fix.commands.iter().flat_map(|command| command.lines());
        lines.extend(commands.map(|line| format!("    {}", palette.paint(Style::Cyan, line))));
    }
    lines.push(if can_start {
        palette.paint(Style::Green, "\nThis host can run a box.\n")
    } else {
        palette.paint(Style::Red, "\nThis host cannot run a box.\n")
    });
    lines.join("\n")
}

pub(super) fn json(checks: &[Check], can_start: bool) -> String {
    let check = |Check { name, status, finding, fix }: &Check| {
        let fix = fix.as_ref().map(|fix| json!({"advice": fix.advice, "commands": fix.commands}));
        json!({"name": name, "status": describe(*status).0, "finding": finding, "fix": fix})
    };
    let checks: Vec<_> = checks.iter().map(check).collect();
    format!("{}\n", json!({"can_start": can_start, "checks": checks}))
}

fn describe(status: Status) -> (&'static str, Style) {
    match status {
        Status::Ok => ("ok", Style::Green),
        Status::Warning => ("warning", Style::Yellow),
        Status::Failure => ("failure", Style::Red),
        Status::Skipped => ("skipped", Style::Dim),
    }
}

/// Each fix, with the checks that it mends. A warning's fix can wait while there is a failure.
fn distinct_fixes(checks: &[Check]) -> Vec<(&Fix, Vec<&str>)> {
    let has_failed = checks.iter().any(|check| check.status == Status::Failure);
    let mut fixes: Vec<(&Fix, Vec<&str>)> = Vec::new();
    for check in checks.iter().filter(|check| !has_failed || check.status == Status::Failure) {
        let Some(fix) = &check.fix else { continue };
        match fixes.iter_mut().find(|(earlier, _)| *earlier == fix) {
            Some((_, names)) => names.push(check.name),
            None => fixes.push((fix, vec![check.name])),
        }
    }
    fixes
}

fn wrap(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < ADVICE_COLUMNS => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}
