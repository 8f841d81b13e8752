//! Prints the changes that are held for review.

use bulkhead_changes::Contents;
use bulkhead_launcher::style::Style;
use serde_json::json;

use super::pager::Pager;
use super::patch::Patch;
use crate::held::Held;
use crate::words;

pub(super) fn heading(out: &mut Pager, all: &[Held], flag: &str) {
    let count = words::count(all.len(), "change");
    out.line(Style::Yellow, &format!("held for review · {count} · `bulkhead accept{flag}` applies, `bulkhead undo{flag} PATH` drops"));
}

pub(super) fn patches(out: &mut Pager, all: &[Held]) {
    for held in all {
        out.line(Style::Plain, "");
        if !held.substitute.author.command.is_empty() {
            out.line(Style::Yellow, &format!("# {}", command(held)));
        }
        if let Some(obstacle) = held.obstacle(false) {
            out.line(Style::Yellow, &format!("# {}: {obstacle}", held.name));
        }
        patch(held).lines.iter().for_each(|(style, line)| out.line(*style, line));
    }
}

pub(super) fn stat(out: &mut Pager, all: &[Held]) {
    let row = |held: &Held| {
        let Patch { added, removed, .. } = patch(held);
        [
            format!(" {}", held.verb()),
            held.name.clone(),
            format!("+{added} -{removed}"),
            command(held),
        ]
    };
    out.line(Style::Plain, "");
    words::table(&all.iter().map(row).collect::<Vec<_>>())
        .iter()
        .for_each(|line| out.line(Style::Plain, line));
}

pub(super) fn json(out: &mut Pager, all: &[Held]) {
    for held in all {
        let Patch { lines, added, removed, .. } = patch(held);
        let author = &held.substitute.author;
        let object = json!({
            "kind": "held", "path": held.name, "change": held.verb(), "lines_added": added, "lines_removed": removed,
            "patch": lines.iter().map(|(_, line)| format!("{line}\n")).collect::<String>(),
            "obstacle": held.obstacle(false), "command": author.command,
            "run": author.run.split_once('-').map(|(_, id)| id),
        });
        out.line(Style::Plain, &words::json_line(&object));
    }
}

fn command(held: &Held) -> String {
    let author = &held.substitute.author;
    words::brief(&if author.is_session {
        format!("(edits by {})", author.command)
    } else {
        author.command.clone()
    })
}

fn patch(held: &Held) -> Patch {
    let mut patch = Patch::default();
    if let Some([before, after]) = held.nodes() {
        patch.write_as_text(
            [&held.name, &held.name],
            [&before, &after],
            &Contents::new(Vec::new()),
        );
    }
    patch
}
