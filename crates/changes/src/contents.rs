//! Reads and compares the content of files, wherever it is kept.

use std::cell::OnceCell;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;

use bulkhead_change_store::disk::{self, Found};
use bulkhead_change_store::record::Hash;
use bulkhead_change_store::{MAX_TEXT_BYTES, Objects, Store, is_text};

use crate::node::{Content, File, Node, Source};

pub struct Contents {
    stores: Vec<Store>,
    /// Opened at the first read, since a summary seldom needs any content.
    objects: OnceCell<Objects>,
    layers: Vec<Layer>,
}

/// The ranges that one change overwrote, as they were before it.
struct Layer {
    ranges: Vec<(u64, Hash)>,
    below: Option<usize>,
}

impl Contents {
    pub fn new(stores: Vec<Store>) -> Self {
        Self { stores, objects: OnceCell::new(), layers: Vec::new() }
    }

    /// The content from before a change that was made in place, given the content after it.
    pub(crate) fn earlier(
        &mut self,
        later: &Content,
        size: u64,
        ranges: Vec<(u64, Hash)>,
    ) -> Content {
        let mut layer = later.layer;
        if !ranges.is_empty() {
            self.layers.push(Layer { ranges, below: layer });
            layer = Some(self.layers.len() - 1);
        }
        Content { source: later.source.clone(), size, layer }
    }

    pub fn are_same(&self, one: &Node, other: &Node) -> bool {
        one.mode() == other.mode() && self.are_same_but_for_mode(one, other)
    }

    pub fn are_same_but_for_mode(&self, one: &Node, other: &Node) -> bool {
        match (one, other) {
            (Node::File(one), Node::File(other)) => self.have_same_content(one, other),
            (Node::Folder { .. }, Node::Folder { .. }) => true,
            (Node::Special { .. }, Node::Special { .. }) => true,
            (Node::Unknown, _) => false,
            _ => one == other,
        }
    }

    /// A program can give two versions one stamp, so stamps are used only where no bytes are known. Content that has
    /// been edited in place counts as different, since it is too large to compare.
    pub fn have_same_content(&self, one: &File, other: &File) -> bool {
        let both = [&one.content, &other.content];
        if one.content == other.content {
            true
        } else if one.content.size != other.content.size
            || both.iter().any(|content| content.layer.is_some())
        {
            false
        } else if both.iter().any(|content| content.is_lost()) {
            one.stamp == other.stamp
        } else {
            self.compare(&one.content, &other.content).unwrap_or(false)
        }
    }

    /// Whether nobody has changed what was `left`, but for its mode. Unlike the other comparisons, this sees that an
    /// edit in place has been undone.
    pub fn is_as_left(&self, node: &Node, left: &Node) -> bool {
        match (node, left) {
            (Node::File(file), Node::File(left)) => self.is_file_as_left(file, left),
            _ => self.are_same_but_for_mode(node, left),
        }
    }

    pub fn is_file_as_left(&self, file: &File, left: &File) -> bool {
        let has_layers = file.content.layer.is_some() || left.content.layer.is_some();
        has_layers && file.stamp == left.stamp || self.have_same_content(file, left)
    }

    /// `None` unless it is text, of a size that is compared and merged, and can be read.
    pub fn text(&self, content: &Content) -> Option<Vec<u8>> {
        if content.size > MAX_TEXT_BYTES {
            return None;
        }
        self.read(content).ok().filter(|bytes| is_text(bytes))
    }

    pub fn read(&self, content: &Content) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(content)?.read_to_end(&mut bytes)?;
        bytes.resize(content.size as usize, 0);
        self.for_each_range(content, |offset, range| {
            let place = bytes.iter_mut().skip(offset as usize);
            place.zip(range).for_each(|(byte, earlier)| *byte = *earlier);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Fills an empty file.
    pub fn write(&self, content: &Content, into: &mut fs::File) -> io::Result<()> {
        match &content.source {
            Source::Saved(hash) => self.objects()?.copy(hash, into)?,
            Source::Live(..) => drop(io::copy(&mut open_live(&content.source)?, into)?),
            Source::Bytes(bytes) => into.write_all(bytes)?,
            Source::Lost(_) => return Err(lost()),
        }
        into.set_len(content.size)?;
        self.for_each_range(content, |offset, range| into.write_all_at(range, offset))
    }

    /// Gives the ranges that turn the content's source into the content, in the order in which to write them.
    pub fn for_each_range(
        &self,
        content: &Content,
        mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let layer = |number: Option<usize>| self.layers.get(number?);
        let layers: Vec<_> =
            std::iter::successors(layer(content.layer), |it| layer(it.below)).collect();
        for (offset, hash) in layers.iter().rev().flat_map(|layer| &layer.ranges) {
            let mut range = self.objects()?.read(hash)?;
            range.truncate(content.size.saturating_sub(*offset) as usize);
            if !range.is_empty() {
                visit(*offset, &range)?;
            }
        }
        Ok(())
    }

    fn compare(&self, one: &Content, other: &Content) -> io::Result<bool> {
        let mut one = BufReader::new(self.open(one)?);
        let mut other = BufReader::new(self.open(other)?);
        loop {
            let left = one.fill_buf()?;
            let right = other.fill_buf()?;
            let count = left.len().min(right.len());
            if count == 0 || left.get(..count) != right.get(..count) {
                return Ok(left.is_empty() && right.is_empty());
            }
            one.consume(count);
            other.consume(count);
        }
    }

    /// The content without its ranges.
    fn open(&self, content: &Content) -> io::Result<impl Read> {
        let source: Box<dyn Read> = match &content.source {
            Source::Saved(hash) => self.objects()?.reader(hash)?,
            Source::Live(..) => Box::new(open_live(&content.source)?),
            Source::Bytes(bytes) => Box::new(io::Cursor::new(bytes.clone())),
            Source::Lost(_) => return Err(lost()),
        };
        Ok(source.take(content.size))
    }

    fn objects(&self) -> io::Result<&Objects> {
        if let Some(objects) = self.objects.get() {
            return Ok(objects);
        }
        let opened = Objects::open(self.stores.clone())?;
        Ok(self.objects.get_or_init(|| opened))
    }
}

fn open_live(source: &Source) -> io::Result<fs::File> {
    let Source::Live(path, stamp) = source else { return Err(lost()) };
    let file = disk::open_file(path, stamp.inode)?;
    if Found::of_open(&file)?.state.stamp() == Some(*stamp) { Ok(file) } else { Err(lost()) }
}

fn lost() -> io::Error {
    io::Error::other("its earlier content was not saved, and it has been changed since")
}
