//! Works out what one path should hold once its change is taken back, given what it holds now.

use std::fmt::{self, Display, Formatter};

use bulkhead_changes::{Contents, File, Node, Part};
use similar::TextMerge;

use crate::scratch_git;

/// Why a path is left as it is.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Obstacle {
    /// Someone has changed the same lines since, or it is not text.
    ChangedSince,
    DeletedSince,
    /// It was added since, where the run had left nothing.
    AddedSince,
    NotSaved,
    Unreadable,
    /// Something that stays is where one of its folders should be, or it is a folder that is not empty.
    InTheWay,
    /// It is a git folder in which someone has moved a ref or added a file since.
    GitUsedSince,
    /// It is a git folder whose earlier refs or index name objects that cannot be had.
    ObjectsMissing,
    /// It is the new name of a file that cannot have its old one back.
    OldNameUnavailable,
    Failed(String),
}

pub(super) struct Reverser<'a> {
    pub contents: &'a Contents,
    pub is_git_index: bool,
}

impl Reverser<'_> {
    /// Takes the parts back, from the last to the first. If someone's edits stand in the way of one, the result has
    /// only the later ones taken back, and so is the file as that person left it.
    pub fn reverse_all(&self, now: &Node, parts: &[Part]) -> (Node, Option<Obstacle>) {
        let mut wanted = now.clone();
        for Part { before, after, .. } in parts.iter().rev() {
            match self.reverse(&wanted, before, after) {
                Ok(earlier) => wanted = earlier,
                Err(obstacle) => return (wanted, Some(obstacle)),
            }
        }
        (wanted, None)
    }

    pub fn reverse(&self, now: &Node, before: &Node, after: &Node) -> Result<Node, Obstacle> {
        let same = |one, other| self.contents.is_as_left(one, other);
        // A mode that someone has changed since stays.
        let mode = if now.mode() == after.mode() { before.mode() } else { now.mode() };
        match (now, before, after, mode) {
            (Node::Unknown, ..) => Err(Obstacle::Unreadable),
            (Node::File(now), Node::File(before), Node::File(after), Some(mode)) => {
                Ok(Node::File(File { mode, ..self.reverse_content(now, before, after)? }))
            }
            (Node::Folder { .. }, Node::Folder { .. }, Node::Folder { .. }, Some(mode)) => {
                Ok(Node::Folder { mode })
            }
            _ if same(now, after) || self.is_only_refreshed(now, after) => available(before),
            _ if same(now, before) => Ok(now.clone()),
            (Node::Absent, ..) => Err(Obstacle::DeletedSince),
            (_, _, Node::Absent, _) => Err(Obstacle::AddedSince),
            _ => Err(Obstacle::ChangedSince),
        }
    }

    fn reverse_content(&self, now: &File, before: &File, after: &File) -> Result<File, Obstacle> {
        let is_as_left = self.contents.is_file_as_left(now, after);
        let is_back = || !is_as_left && self.contents.is_file_as_left(now, before);
        if self.contents.have_same_content(before, after) || is_back() {
            return Ok(File { other_names: before.other_names.clone(), ..now.clone() });
        }
        if is_as_left {
            return Some(before.clone())
                .filter(|it| !it.content.is_lost())
                .ok_or(Obstacle::NotSaved);
        }
        let merged = if self.is_git_index {
            scratch_git::merge(after, now, before, self.contents)
        } else {
            self.merge_text(after, now, before)
        };
        merged.ok_or(if before.content.is_lost() {
            Obstacle::NotSaved
        } else {
            Obstacle::ChangedSince
        })
    }

    fn merge_text(&self, base: &File, now: &File, wanted: &File) -> Option<File> {
        let text = |file: &File| self.contents.text(&file.content);
        let texts = [text(base)?, text(now)?, text(wanted)?];
        let [base, ours, theirs] = texts.each_ref().map(Vec::as_slice);
        let merge = TextMerge::from_lines(base, ours, theirs);
        if merge.is_conflicted() {
            return None;
        }
        let mut merged = Vec::new();
        merge.to_writer(&mut merged).ok()?;
        Some(File::with_bytes(now.mode, merged))
    }

    fn is_only_refreshed(&self, now: &Node, after: &Node) -> bool {
        self.is_git_index
            && scratch_git::differences(now, after, self.contents).is_some_and(|it| it.is_empty())
    }
}

pub(super) fn available(node: &Node) -> Result<Node, Obstacle> {
    match node {
        Node::File(file) if file.content.is_lost() => Err(Obstacle::NotSaved),
        Node::Unknown => Err(Obstacle::NotSaved),
        node => Ok(node.clone()),
    }
}

impl Obstacle {
    pub fn is_of_a_git_folder(&self) -> bool {
        matches!(self, Self::GitUsedSince | Self::ObjectsMissing)
    }

    pub fn yields_to_force(&self) -> bool {
        matches!(
            self,
            Self::ChangedSince | Self::DeletedSince | Self::AddedSince | Self::GitUsedSince
        )
    }
}

impl Display for Obstacle {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::ChangedSince => "it has been changed since, and the two changes do not merge",
            Self::DeletedSince => "it has been deleted or moved since",
            Self::AddedSince => "something else has been put there since",
            Self::NotSaved => "too little of it was saved, and it has been changed since",
            Self::Unreadable => "its folder cannot be searched",
            Self::InTheWay => "something that stays is in the way",
            Self::GitUsedSince => "git has been used there since, so its state stays as it is",
            Self::ObjectsMissing => {
                "objects that its earlier state needs are gone, so it stays as it is"
            }
            Self::OldNameUnavailable => "it cannot have its old name back",
            Self::Failed(cause) => cause,
        })
    }
}
