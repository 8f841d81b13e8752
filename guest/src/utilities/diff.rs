//! `diff`. bashkit's has no options for folders or spaces, and does not see how a line ends.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices, group_diff_ops};

use super::{join_path, listing};
use crate::escape;
use crate::files::{is_folder, read_whole};
use crate::job::{Job, base_name};
use crate::notice::{self, unsupported};
use crate::options::Options;
use crate::view::stream;

const ERROR_STATUS: i32 = 2;

pub fn diff(job: &Job, args: &[String]) -> io::Result<i32> {
    #[rustfmt::skip]
    let longs = [
        "--brief:q", "--exclude:x", "--ignore-all-space:w", "--ignore-case:i",
        "--ignore-space-change:b", "--label:L", "--new-file:N", "--recursive:r",
        "--report-identical-files:s", "--text:a", "--unified:u",
    ];
    let parsed = Options::parse(args, "LUx", &longs)?.allow_only("LNUabiqrsuwx --color")?;
    let [old, new] = &parsed.operands[..] else {
        job.print_error("diff: two operands are needed");
        return Ok(ERROR_STATUS);
    };
    let context =
        parsed.value("Uu").map(|lines| if lines.is_empty() { Ok(3) } else { lines.parse() });
    let context = context.transpose().map_err(|_| unsupported("this length of context"))?;
    let given = args.iter().filter(|word| !parsed.operands.contains(word));
    let title = given.fold("diff".to_owned(), |title, word| format!("{title} {word}"));
    let run = Comparison { job, parsed: &parsed, context, title };
    match [old, new].map(|word| run.is_folder(word)) {
        [Some(true), Some(false)] => run.pair(&join_path(old, base_name(new)), new, false),
        [Some(false), Some(true)] => run.pair(old, &join_path(new, base_name(old)), false),
        _ => run.pair(old, new, false),
    }
}

struct Comparison<'a> {
    job: &'a Job,
    parsed: &'a Options,
    /// The lines of context, if the format is the unified one.
    context: Option<usize>,
    /// The command with its options, which is printed before each pair of files in a folder.
    title: String,
}

impl Comparison<'_> {
    fn is_folder(&self, word: &str) -> Option<bool> {
        self.job.files().quietly().stat(&self.job.path(word), true).ok().map(|it| is_folder(&it))
    }

    /// Reports an error and returns `None`, except that with `-N` a missing file counts as empty.
    fn or_absent<T: Default>(&self, word: &str, got: io::Result<T>) -> Option<T> {
        match got {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.parsed.has("N") => {
                Some(T::default())
            }
            got => got
                .inspect_err(|it| {
                    self.job.print_error(&format!("diff: {word}: {}", notice::reason(it)))
                })
                .ok(),
        }
    }

    fn pair(&self, old: &str, new: &str, is_inner: bool) -> io::Result<i32> {
        self.job.stop.check()?;
        match [old, new].map(|word| self.is_folder(word)) {
            [Some(one), Some(other)] if one != other => {
                let [one, other] =
                    [one, other].map(|is| if is { "directory" } else { "regular file" });
                self.job
                    .print(&format!("File {old} is a {one} while file {new} is a {other}\n"))?;
                Ok(1)
            }
            kinds if !kinds.contains(&Some(true)) => self.files(old, new, is_inner),
            _ if is_inner && !self.parsed.has("r") => {
                self.job.print(&format!("Common subdirectories: {old} and {new}\n")).map(|()| 0)
            }
            _ => self.folders(old, new),
        }
    }

    fn folders(&self, old: &str, new: &str) -> io::Result<i32> {
        let names = |word| {
            let entries = self.or_absent(word, self.job.files().list(&self.job.path(word)))?;
            Some(entries.into_iter().map(|it| escape::word(it.0)).collect::<BTreeSet<_>>())
        };
        let [Some(olds), Some(news)] = [old, new].map(names) else { return Ok(ERROR_STATUS) };
        let excluded = self.parsed.globs("x")?;
        let mut status = 0;
        for name in olds.union(&news).filter(|name| !excluded.is_match(name)) {
            status = status.max(match (olds.contains(name), news.contains(name)) {
                (is_old, is_new) if is_old != is_new && !self.parsed.has("N") => {
                    self.job
                        .print(&format!("Only in {}: {name}\n", if is_old { old } else { new }))?;
                    1
                }
                _ => self.pair(&join_path(old, name), &join_path(new, name), true)?,
            });
        }
        Ok(status)
    }

    fn files(&self, old: &str, new: &str, is_inner: bool) -> io::Result<i32> {
        let job = self.job;
        let parsed = self.parsed;
        let read = |word: &str| {
            if word == "-" || stream(word.as_ref()) == Some(0) {
                self.or_absent(word, read_whole(job.input()))
            } else {
                self.or_absent(word, job.files().read(&job.path(word)))
            }
        };
        let [Some(before), Some(after)] = [old, new].map(read) else { return Ok(ERROR_STATUS) };
        let is_binary = !parsed.has("a") && (before.contains(&0) || after.contains(&0));
        let [olds, news] = [&before, &after].map(|bytes| {
            if is_binary {
                vec![&bytes[..]]
            } else {
                bytes.split_inclusive(|byte| *byte == b'\n').collect()
            }
        });
        let keys =
            [&olds, &news].map(|lines| lines.iter().map(|it| self.key(it)).collect::<Vec<_>>());
        let [old_keys, new_keys] = &keys;
        if old_keys == new_keys {
            if parsed.has("s") {
                job.print(&format!("Files {old} and {new} are identical\n"))?;
            }
            return Ok(0);
        } else if is_binary || parsed.has("q") {
            let what = if parsed.has("q") { "Files" } else { "Binary files" };
            return job.print(&format!("{what} {old} and {new} differ\n")).map(|()| 1);
        }
        let mut text =
            if is_inner { format!("{} {old} {new}\n", self.title) } else { String::new() };
        let changes = renumbered(capture_diff_slices(Algorithm::Myers, old_keys, new_keys));
        match self.context {
            None => changes.iter().for_each(|change| normal(&mut text, change, &olds, &news)),
            Some(context) => {
                let mut labels = parsed.options.iter().filter(|(option, _)| option == "L");
                for (mark, word) in [("---", old), ("+++", new)] {
                    let found =
                        job.files().quietly().stat(&job.path(word), true).unwrap_or_default();
                    let dated = format!("{word}\t{}", listing::full_time(&found));
                    text += &format!("{mark} {}\n", labels.next().map_or(&dated, |(_, it)| it));
                }
                for hunk in group_diff_ops(changes, context.min(1 << 30)) {
                    unified(&mut text, &hunk, &olds, &news);
                }
            }
        }
        job.print(&text).map(|()| 1)
    }

    /// Returns the line as it is compared, without the spaces or case that the options ignore.
    fn key(&self, line: &[u8]) -> Vec<u8> {
        let mut key = line.to_vec();
        if self.parsed.has("w") {
            key.retain(|byte| !byte.is_ascii_whitespace());
        } else if self.parsed.has("b") {
            let spaced = |byte: &u8| if byte.is_ascii_whitespace() { b' ' } else { *byte };
            key = line.trim_ascii_end().iter().map(spaced).collect();
            key.dedup_by(|one, other| [*one, *other] == *b"  ");
        }
        if self.parsed.has("i") {
            key.make_ascii_lowercase();
        }
        key
    }
}

/// Recomputes each change's position, since `similar` may misplace one on the side where it is
/// empty.
fn renumbered(changes: Vec<DiffOp>) -> Vec<DiffOp> {
    let mut old_end = 0;
    let mut new_end = 0;
    let place = |change: DiffOp| {
        let tag = change.tag();
        let old_len = change.old_range().len();
        let new_len = change.new_range().len();
        let old_index = old_end;
        let new_index = new_end;
        old_end += old_len;
        new_end += new_len;
        match tag {
            DiffTag::Equal => DiffOp::Equal { old_index, new_index, len: old_len },
            _ => DiffOp::Replace { old_index, old_len, new_index, new_len },
        }
    };
    changes.into_iter().map(place).collect()
}

fn show(text: &mut String, mark: &str, lines: &[&[u8]], range: Range<usize>) {
    for line in lines.get(range).unwrap_or_default() {
        let end = if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
        *text += &format!("{mark}{}{end}", escape::encode(line));
    }
}

fn normal(text: &mut String, change: &DiffOp, olds: &[&[u8]], news: &[&[u8]]) {
    let (tag, old, new) = change.as_tag_tuple();
    let span = |range: &Range<usize>| match range.len() {
        0 | 1 => range.end.to_string(),
        _ => format!("{},{}", range.start + 1, range.end),
    };
    let letter = match (old.len(), new.len()) {
        _ if tag == DiffTag::Equal => return,
        (0, _) => 'a',
        (_, 0) => 'd',
        _ => 'c',
    };
    *text += &format!("{}{letter}{}\n", span(&old), span(&new));
    show(text, "< ", olds, old);
    *text += if letter == 'c' { "---\n" } else { "" };
    show(text, "> ", news, new);
}

fn unified(text: &mut String, hunk: &[DiffOp], olds: &[&[u8]], news: &[&[u8]]) {
    let span = |side: fn(&DiffOp) -> Range<usize>| {
        let start = hunk.first().map_or(0, |first| side(first).start);
        match hunk.iter().map(|change| side(change).len()).sum() {
            0usize => format!("{start},0"),
            1 => (start + 1).to_string(),
            length => format!("{},{length}", start + 1),
        }
    };
    *text += &format!("@@ -{} +{} @@\n", span(DiffOp::old_range), span(DiffOp::new_range));
    for (tag, old, new) in hunk.iter().map(DiffOp::as_tag_tuple) {
        if tag == DiffTag::Equal {
            show(text, " ", olds, old);
        } else {
            show(text, "-", olds, old);
            show(text, "+", news, new);
        }
    }
}
