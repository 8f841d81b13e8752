//! What the demo prints.

use std::io::{self, Stdout, Write};

use bulkhead_audit_log::{Decision, Verdict};
use bulkhead_proto::text::printable;

use super::checks::Check;
use super::{Session, files};
use bulkhead_launcher::style::{Palette, Style};

const NEXT_STEPS: &str = "\
In a project's folder, run your agent:  bulkhead run -- claude    (or codex, or pi)
Try its rules yourself:                 bulkhead shell
See what was decided:                   bulkhead log
Get the config and the policy to edit:  bulkhead init";

pub(super) struct Report {
    out: Stdout,
    palette: Palette,
}

impl Report {
    pub fn to_stdout() -> Self {
        let out = io::stdout();
        Self { palette: Palette::of(&out), out }
    }

    pub fn print(&mut self, session: &Session, checks: &[Check]) -> io::Result<()> {
        self.heading("A scripted agent has just worked on a small project, inside a box")?;
        self.transcript(&session.transcript)?;
        self.heading("Every command and every file was a decision")?;
        self.decisions(&session.decisions)?;
        self.heading("This is the rule that kept .env closed")?;
        let rules = files::POLICY.text.split("\n\n");
        for line in rules.filter(|rule| rule.starts_with("@id(\"no_env\")")).flat_map(str::lines) {
            self.line(Style::Cyan, line)?;
        }
        self.heading("Checked from outside the box")?;
        for Check { claim, held } in checks {
            if *held {
                self.line(Style::Green, &format!("✓ {claim}"))?
            } else {
                self.line(Style::Red, &format!("✗ NOT TRUE: {claim}"))?
            }
        }
        self.heading("The temporary project is gone. What to try next")?;
        NEXT_STEPS.lines().try_for_each(|line| self.line(Style::Plain, line))
    }

    /// From the agent's first words on. Before them is the box's own start-up line.
    fn transcript(&mut self, transcript: &str) -> io::Result<()> {
        for line in transcript.lines().skip_while(|line| !line.starts_with("> ")) {
            let style = match line.split_once(' ') {
                Some((">", _)) => Style::Cyan,
                Some(("$", _)) => Style::Bold,
                _ if line.contains("[policy: ") => Style::Red,
                _ => Style::Plain,
            };
            self.line(style, line)?;
        }
        Ok(())
    }

    fn decisions(&mut self, decisions: &[Decision]) -> io::Result<()> {
        let mut rows: Vec<_> =
            decisions.iter().filter_map(|decision| Some((describe(decision)?, decision))).collect();
        rows.dedup_by(|later, earlier| later.0 == earlier.0 && later.1.rule == earlier.1.rule);
        let width =
            rows.iter().map(|(describe, _)| describe.chars().count()).max().unwrap_or_default();
        for (describe, Decision { verdict, rule, description, .. }) in &rows {
            let why = description.as_deref().unwrap_or_default();
            match verdict {
                Verdict::Permit => {
                    self.line(Style::Green, &format!("✓ permit  {describe:width$}  {rule}"))?;
                }
                Verdict::Deny => {
                    self.line(Style::Red, &format!("✗ deny    {describe:width$}  {rule}: {why}"))?;
                }
            }
        }
        match decisions.len() - rows.len() {
            0 => Ok(()),
            more => self.line(Style::Dim, &format!("and {more} more, such as looking up a name")),
        }
    }

    fn heading(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "\n{}\n", self.palette.paint(Style::Bold, text))
    }

    fn line(&mut self, style: Style, text: &str) -> io::Result<()> {
        match text {
            "" => writeln!(self.out),
            _ => writeln!(self.out, "  {}", self.palette.paint(style, &printable(text))),
        }
    }
}

/// The decision in plain words, or `None` for a permit that is only routine.
fn describe(decision: &Decision) -> Option<String> {
    let verb = match decision.operation.as_deref() {
        _ if decision.action.starts_with("shell:") => "run",
        Some("read_content") => "read",
        Some("enumerate") => "list",
        Some("remove_file") => "delete",
        _ if decision.verdict == Verdict::Permit => return None,
        operation => operation.unwrap_or(&decision.action),
    };
    let resource = decision.resource.strip_prefix("~/project/").unwrap_or(&decision.resource);
    let words: Vec<_> =
        [resource].into_iter().chain(decision.args.iter().map(|arg| &**arg)).collect();
    Some(format!("{verb:6} {}", words.join(" ")))
}
