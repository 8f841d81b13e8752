//! Writes a file's change as git would.

use std::time::{Duration, Instant};

use bulkhead_change_store::MAX_TEXT_BYTES;
use bulkhead_changes::{Contents, FileChange, Node, Run, Source, StepId};
use bulkhead_launcher::style::Style;
use bulkhead_proto::text;
use similar::udiff::UnifiedHunkHeader;
use similar::{Algorithm, ChangeTag, capture_diff_slices_deadline, group_diff_ops};

use crate::words;

const CONTEXT_LINES: usize = 3;
/// After this long, a file's patch is still right but no longer the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);
const NO_FILE: &str = "/dev/null";

#[derive(Default)]
pub(super) struct Patch {
    pub steps: Vec<StepId>,
    /// Not escaped, and without their line ends.
    pub lines: Vec<(Style, String)>,
    pub added: usize,
    pub removed: usize,
}

/// There are several if someone else changed the file between two steps, so that their edits are not shown.
pub(super) fn patches(file: &FileChange, run: &Run, contents: &Contents) -> Vec<Patch> {
    let path = words::path(&file.change.path, run);
    let mut patches = Vec::new();
    for (number, part) in file.change.parts.iter().enumerate() {
        let mut patch = Patch { steps: part.steps.clone(), ..Patch::default() };
        match file.renamed_from.as_ref().filter(|_| number == 0) {
            Some(old) => {
                patch.steps = old.steps().into_iter().chain(patch.steps).collect();
                patch.steps.sort();
                patch.steps.dedup();
                patch.write(
                    [&words::path(&old.path, run), &path],
                    [old.before(), &part.after],
                    contents,
                )
            }
            None => patch.write([&path, &path], [&part.before, &part.after], contents),
        }
        patches.push(patch);
    }
    patches
}

impl Patch {
    fn write(&mut self, names: [&str; 2], nodes: [&Node; 2], contents: &Contents) {
        self.write_with(names, nodes, contents, |node| text_of(node, contents));
    }

    /// Shows the content even if git would call it binary. A script with a zero byte in it still runs.
    pub fn write_as_text(&mut self, names: [&str; 2], nodes: [&Node; 2], contents: &Contents) {
        self.write_with(names, nodes, contents, |node| {
            match node.file().map(|file| &file.content.source) {
                Some(Source::Bytes(bytes)) if bytes.len() as u64 <= MAX_TEXT_BYTES => {
                    Some(bytes.to_vec())
                }
                _ => text_of(node, contents),
            }
        });
    }

    fn write_with(
        &mut self,
        [old, new]: [&str; 2],
        [before, after]: [&Node; 2],
        contents: &Contents,
        text_of: impl Fn(&Node) -> Option<Vec<u8>>,
    ) {
        let names = [("a", old), ("b", new)]
            .map(|(side, path)| format!("{side}/{}", path.trim_start_matches('/')));
        let [old_name, new_name] = &names;
        self.header(format!("diff --git {old_name} {new_name}"));
        let kind = |node: &Node| if node.is_folder() { "folder" } else { "file" };
        match (mode(before), mode(after)) {
            (None, Some(mode)) => self.header(format!("new {} mode {mode:06o}", kind(after))),
            (Some(mode), None) => self.header(format!("deleted {} mode {mode:06o}", kind(before))),
            (Some(one), Some(other)) if one != other => {
                self.header(format!("old mode {one:06o}"));
                self.header(format!("new mode {other:06o}"));
            }
            _ => {}
        }
        if old != new {
            self.header(format!("rename from {old}"));
            self.header(format!("rename to {new}"));
        }
        if contents.are_same_but_for_mode(before, after) {
            return;
        }
        let old_name = if before.is_absent() { NO_FILE } else { old_name };
        let new_name = if after.is_absent() { NO_FILE } else { new_name };
        match (text_of(before), text_of(after)) {
            (Some(old), Some(new)) if old == new => {}
            (Some(old), Some(new)) => {
                self.header(format!("--- {old_name}"));
                self.header(format!("+++ {new_name}"));
                self.hunks(&old, &new);
            }
            _ if [before, after].iter().any(|it| {
                it.file()
                    .is_some_and(|it| it.content.is_lost() && it.content.size <= MAX_TEXT_BYTES)
            }) =>
            {
                let line = format!(
                    "Files {old_name} and {new_name} differ, and are no longer both there to compare"
                );
                self.lines.push((Style::Plain, line));
            }
            _ => {
                let sizes = [before, after]
                    .map(|it| words::size(it.file().map_or(0, |it| it.content.size)));
                let line = format!(
                    "Binary or large files {old_name} and {new_name} differ ({})",
                    sizes.join(" to ")
                );
                self.lines.push((Style::Plain, line));
            }
        }
    }

    fn hunks(&mut self, old: &[u8], new: &[u8]) {
        let [old, new] =
            [old, new].map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
        let deadline = Some(Instant::now() + DIFF_TIMEOUT);
        let operations = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        for hunk in group_diff_ops(operations, CONTEXT_LINES) {
            self.lines.push((Style::Cyan, UnifiedHunkHeader::new(&hunk).to_string()));
            for change in hunk.iter().flat_map(|operation| operation.iter_changes(&old, &new)) {
                let (style, sign) = match change.tag() {
                    ChangeTag::Equal => (Style::Plain, ' '),
                    ChangeTag::Delete => (Style::Red, '-'),
                    ChangeTag::Insert => (Style::Green, '+'),
                };
                self.removed += usize::from(sign == '-');
                self.added += usize::from(sign == '+');
                let line = change.value().strip_suffix(b"\n");
                let shown = text::as_text(text::path(line.unwrap_or(change.value())));
                self.lines.push((style, format!("{sign}{shown}")));
                if line.is_none() {
                    self.lines.push((Style::Plain, r"\ No newline at end of file".into()));
                }
            }
        }
    }

    fn header(&mut self, line: String) {
        self.lines.push((Style::Bold, line));
    }
}

/// With the type's bits, as git shows it.
fn mode(node: &Node) -> Option<u32> {
    match node {
        Node::Absent | Node::Unknown => None,
        Node::File(file) => Some(0o100000 | file.mode),
        Node::Folder { mode } => Some(0o40000 | mode),
        Node::LeftOut { .. } => Some(0o40000),
        Node::Link { .. } => Some(0o120000),
        Node::Special { mode } => Some(*mode),
    }
}

fn text_of(node: &Node, contents: &Contents) -> Option<Vec<u8>> {
    match node {
        Node::File(file) => contents.text(&file.content),
        Node::Link { target } => Some(text::bytes(target)),
        Node::Unknown => None,
        _ => Some(Vec::new()),
    }
}
