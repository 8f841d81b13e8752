//! `tar` and `gzip`. bashkit's lose modes, times and links, and refuse what compresses well.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Component, Path, PathBuf};

use bulkhead_proto::text;
use bulkhead_proto::v1::file_call::Purpose;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use globset::GlobSet;
use rustix::fs::FileType;
use tar::{Archive, Builder, Entry, EntryType, Header};

use super::streams::{is_input, or_input, source};
use super::{file_path, for_each_operand, join_path};
use crate::escape;
use crate::files::kind;
use crate::job::{CHUNK, Job};
use crate::notice::unsupported;
use crate::options::Options;

const GZIP_MAGIC: &[u8] = &[0x1F, 0x8B];

fn target<'a>(job: &'a Job, word: &str, mode: u32) -> io::Result<BufWriter<Box<dyn Write + 'a>>> {
    let target: Box<dyn Write> = match word {
        "-" | "/dev/stdout" => Box::new(job.output()),
        _ => Box::new(job.files().open(&file_path(job, word)?, Purpose::Replace, mode & 0o777)?),
    };
    Ok(BufWriter::with_capacity(CHUNK, target))
}

pub fn gunzip(job: &Job, args: &[String]) -> io::Result<i32> {
    gzip(job, &[&["-d".into()], args].concat())
}

pub fn zcat(job: &Job, args: &[String]) -> io::Result<i32> {
    gzip(job, &[&["-cd".into()], args].concat())
}

pub fn gzip(job: &Job, args: &[String]) -> io::Result<i32> {
    let longs = ["--best:9", "--decompress:d", "--force:f", "--keep:k", "--stdout:c", "--test:t"];
    let parsed = Options::parse(args, "", &longs)?.allow_only("123456789cdfknqt")?;
    let level = parsed.last("123456789").and_then(|(level, _)| level.parse().ok()).unwrap_or(6);
    let files = job.files();
    for_each_operand(job, "gzip:", &or_input(parsed.operands.clone()), |word| {
        let mut from = source(job, word)?;
        if parsed.has("t") {
            return io::copy(&mut MultiGzDecoder::new(from), &mut io::sink()).map(drop);
        }
        let name = match (word.strip_suffix(".gz"), word.strip_suffix(".tgz")) {
            _ if parsed.has("c") || is_input(word) => "-".to_owned(),
            _ if !parsed.has("d") => format!("{word}.gz"),
            (Some(stem), _) => stem.to_owned(),
            (_, Some(stem)) => format!("{stem}.tar"),
            _ => return Err(io::Error::other("unknown suffix")),
        };
        let found = (name != "-").then(|| files.stat(&job.path(word), true)).transpose()?;
        if found.is_some()
            && !parsed.has("f")
            && kind(&files.stat(&job.path(word), false)?) != FileType::RegularFile
        {
            return Err(io::Error::other("not a regular file"));
        } else if found.is_some() && !parsed.has("df") && word.ends_with(".gz") {
            return Err(io::Error::other("already has .gz suffix"));
        } else if found.is_some()
            && !parsed.has("f")
            && files.quietly().stat(&job.path(&name), false).is_ok()
        {
            return Err(io::Error::other(format!("{name} already exists")));
        }
        let mut to = target(job, &name, found.map_or(0, |found| found.mode))?;
        let copied = if parsed.has("d") {
            io::copy(&mut MultiGzDecoder::new(from), &mut to).map(drop)
        } else {
            let mut encoder = GzEncoder::new(&mut to, Compression::new(level));
            io::copy(&mut from, &mut encoder).and_then(|_| encoder.try_finish())
        };
        let copied = copied.and_then(|()| to.flush());
        let Some(found) = found else { return copied };
        copied.inspect_err(|_| drop(files.quietly().remove_file(&job.path(&name))))?;
        files.copy_attributes(&found, &job.path(&name))?;
        if parsed.has("k") { Ok(()) } else { files.remove_file(&job.path(word)) }
    })
}

pub fn tar(job: &Job, args: &[String]) -> io::Result<i32> {
    // In the old style, the first word holds the letters and their values follow.
    let mut words = args.iter().peekable();
    let mut expanded = Vec::new();
    for letter in words.next_if(|word| !word.starts_with('-')).into_iter().flat_map(|it| it.chars())
    {
        expanded.push(format!("-{letter}"));
        expanded.extend(words.next_if(|_| "Cf".contains(letter)).cloned());
    }
    expanded.extend(words.cloned());
    #[rustfmt::skip]
    let longs = [
        "--create:c", "--directory:C", "--exclude=", "--extract:x", "--file:f", "--gzip:z", "--list:t",
        "--strip-components=", "--to-stdout:O", "--verbose:v",
    ];
    let parsed = Options::parse(&expanded, "Cf", &longs)?;
    let parsed = parsed.allow_only("COcfptvxz --exclude --no-same-owner --strip-components")?;
    if parsed.options.iter().filter(|(option, _)| option == "C").count() > 1 {
        return Err(unsupported("a second -C"));
    }
    let within = &Job { cwd: job.path(parsed.value("C").unwrap_or(".")), ..job.clone() };
    within.files().stat(&within.cwd, true)?;
    let file = parsed.value("f").unwrap_or("-");
    let mut run = Tar {
        job: within,
        parsed: &parsed,
        excluded: parsed.globs("--exclude")?,
        archive_path: None,
    };
    if parsed.has("c") {
        if parsed.operands.is_empty() {
            return Err(io::Error::other("there is nothing to archive"));
        }
        let mut to = target(job, file, 0o666)?;
        run.archive_path =
            job.files().quietly().find(&job.path(file), true).ok().map(|found| found.0);
        let status = if parsed.has("z") {
            let mut encoder = GzEncoder::new(&mut to, Compression::default());
            let status = run.create(&mut encoder)?;
            encoder.try_finish()?;
            status
        } else {
            run.create(&mut to)?
        };
        return to.flush().map(|()| status);
    } else if !parsed.has("tx") {
        return Err(io::Error::other("one of -c, -t and -x is needed"));
    }
    let mut from = BufReader::with_capacity(CHUNK, source(job, file)?);
    let status = if parsed.has("z") || from.fill_buf()?.starts_with(GZIP_MAGIC) {
        run.read(&mut MultiGzDecoder::new(&mut from))?
    } else {
        run.read(&mut from)?
    };
    Ok(status)
}

struct Tar<'a> {
    job: &'a Job,
    parsed: &'a Options,
    excluded: GlobSet,
    /// The archive that is being made, which must not be added to itself.
    archive_path: Option<PathBuf>,
}

impl Tar<'_> {
    /// A pattern may match any run of whole components.
    fn is_excluded(&self, name: &str) -> bool {
        let name = name.trim_end_matches('/');
        let slashes = || name.match_indices('/').map(|(at, _)| at);
        let mut runs = slashes().chain([name.len()]).flat_map(|end| {
            [0].into_iter()
                .chain(slashes().map(|at| at + 1))
                .filter_map(move |start| name.get(start..end))
        });
        runs.any(|run| self.excluded.is_match(run))
    }

    fn create(&self, to: &mut dyn Write) -> io::Result<i32> {
        let mut builder = Builder::new(to);
        let status = self.add(&mut builder, &self.parsed.operands)?;
        builder.finish().map(|()| 2 * status)
    }

    fn add(&self, builder: &mut Builder<&mut dyn Write>, words: &[String]) -> io::Result<i32> {
        let files = self.job.files();
        let mut status = 0;
        let words: Vec<_> = words.iter().filter(|word| !self.is_excluded(word)).cloned().collect();
        let failed = for_each_operand(self.job, "tar:", &words, |word| {
            if word.split('/').any(|name| name == "..") {
                return Err(unsupported("`..` in a member's name"));
            }
            let word = Some(word.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(word);
            let (path, found) = files.find(&self.job.path(word), false)?;
            if self.archive_path.as_ref() == Some(&path) {
                return Ok(());
            }
            let mut header = Header::new_gnu();
            header.set_mode(found.mode & 0o7777);
            header.set_mtime(found.modified_seconds.max(0).unsigned_abs());
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(0);
            let shown =
                if kind(&found) == FileType::Directory { join_path(word, "") } else { word.into() };
            let name =
                escape::decode(if shown == "/" { "./" } else { shown.trim_start_matches('/') });
            match (self.parsed.has("v"), self.archive_path.is_some()) {
                (true, true) => self.job.print(&format!("{shown}\n"))?,
                (true, false) => self.job.print_error(&shown),
                (false, _) => {}
            }
            match kind(&found) {
                FileType::RegularFile => {
                    let bytes = files.read(&path)?;
                    header.set_size(bytes.len() as u64);
                    append(builder, header, &name, &[], &bytes)
                }
                FileType::Symlink => {
                    header.set_entry_type(EntryType::Symlink);
                    append(builder, header, &name, &text::bytes(files.read_link(&path)?), &[])
                }
                FileType::Directory => {
                    header.set_entry_type(EntryType::Directory);
                    append(builder, header, &name, &[], &[])?;
                    let entries = files.list(&path)?.into_iter();
                    let children: Vec<_> =
                        entries.map(|it| join_path(word, &escape::word(it.0))).collect();
                    self.add(builder, &children).map(|inner| status |= inner)
                }
                _ => Err(io::Error::other("a special file is left out")),
            }
        })?;
        Ok(status | failed)
    }

    fn read(&self, from: &mut dyn Read) -> io::Result<i32> {
        let wanted = &self.parsed.operands;
        let mut status = 0;
        let mut missing: Vec<&String> = wanted.iter().collect();
        // Links and the attributes of folders come last, so that no member is written through a
        // link of the archive's.
        let mut deferred = Vec::new();
        let mut archive = Archive::new(from);
        for entry in archive.entries()? {
            let mut entry = entry?;
            let name = escape::encode(&entry.path_bytes());
            let covers = |word: &String| Path::new(&name).starts_with(word);
            missing.retain(|word| !covers(word));
            let is_member = entry.header().entry_type() != EntryType::XGlobalHeader;
            if !is_member
                || self.is_excluded(&name)
                || !(wanted.is_empty() || wanted.iter().any(covers))
            {
                continue;
            } else if self.parsed.has("t") && self.parsed.has("v") {
                self.job.print(&format!(
                    "{:04o} {:>9} {name}\n",
                    entry.header().mode()?,
                    entry.size()
                ))?;
            } else if self.parsed.has("tv") {
                self.job.print(&format!("{name}\n"))?;
            }
            if self.parsed.has("O") {
                io::copy(&mut entry, &mut self.job.output())?;
            } else if self.parsed.has("x") {
                status |= for_each_operand(self.job, "tar:", &[name], |_| {
                    self.extract(&mut entry, &mut deferred)
                })?;
            }
        }
        io::copy(archive.into_inner(), &mut io::sink())?;
        let files = self.job.files();
        deferred.sort_by_key(|(_, step)| matches!(step, Deferred::Folder(..)));
        for (path, step) in deferred {
            status |= for_each_operand(self.job, "tar:", &[escape::word(&path)], |_| match step {
                // One link must not be placed through another.
                Deferred::Link(ref target)
                    if files.find(path.parent().unwrap_or(&path), true)?.0
                        != path.parent().unwrap_or(&path) =>
                {
                    Err(io::Error::other(format!(
                        "a link to {} would lie behind a link",
                        target.display()
                    )))
                }
                Deferred::Link(ref target) => {
                    self.remove_existing(&path).and_then(|()| files.symlink(target, &path))
                }
                Deferred::Folder(seconds) => files.set_time(&path, seconds, 0),
            })?;
        }
        missing
            .iter()
            .for_each(|word| self.job.print_error(&format!("tar: {word}: Not found in archive")));
        Ok(if missing.is_empty() { 2 * status } else { 2 })
    }

    /// Returns where a member is extracted to, unless all of its name is stripped.
    fn destination(&self, name: &Path) -> io::Result<Option<PathBuf>> {
        let count = self.parsed.value("--strip-components").unwrap_or("0").parse();
        let parts = name.components().filter(|part| *part != Component::RootDir);
        let kept: PathBuf = parts.skip(count.map_err(io::Error::other)?).collect();
        if kept.components().any(|part| part == Component::ParentDir) {
            return Err(io::Error::other("a member's name contains '..'"));
        }
        let top = self.job.files().find(&self.job.cwd, true)?.0;
        Ok(kept.file_name().map(|_| top.join(&kept).components().collect()))
    }

    fn remove_existing(&self, path: &Path) -> io::Result<()> {
        let files = self.job.files();
        files.quietly().stat(path, false).map_or(Ok(()), |_| files.remove_file(path))
    }

    fn extract(
        &self,
        entry: &mut Entry<'_, impl Read>,
        deferred: &mut Vec<(PathBuf, Deferred)>,
    ) -> io::Result<()> {
        let Some(path) = self.destination(&entry.path()?)? else { return Ok(()) };
        let mode = entry.header().mode()? & 0o777;
        let seconds = entry.header().mtime()? as i64;
        let files = self.job.files();
        files.make_folders(path.parent().unwrap_or(&path))?;
        let files = if self.parsed.has("p") { files.with_umask(0) } else { files };
        let linked = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => {
                if files.quietly().stat(&path, true).is_err() {
                    files.make_folder(&path, mode | 0o700)?;
                }
                deferred.push((path, Deferred::Folder(seconds)));
            }
            EntryType::Symlink => deferred.push((path, Deferred::Link(linked))),
            EntryType::Link => {
                self.remove_existing(&path)?;
                files.hard_link(&self.destination(&linked)?.unwrap_or_default(), &path)?;
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.remove_existing(&path)?;
                let mut to =
                    BufWriter::with_capacity(CHUNK, files.open(&path, Purpose::Replace, mode)?);
                if io::copy(entry, &mut to)? < entry.size() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                to.flush()?;
                files.set_time(&path, seconds, 0)?;
            }
            _ => return Err(io::Error::other("a special file is left out")),
        }
        Ok(())
    }
}

/// Adds a member with exactly these names. The library's own way would drop a leading `./`.
fn append(
    builder: &mut Builder<&mut dyn Write>,
    mut header: Header,
    name: &[u8],
    link: &[u8],
    data: &[u8],
) -> io::Result<()> {
    let fields = header.as_old_mut();
    for (field, value, long_type) in [
        (&mut fields.linkname, link, EntryType::GNULongLink),
        (&mut fields.name, name, EntryType::GNULongName),
    ] {
        field.iter_mut().zip(value).for_each(|(slot, byte)| *slot = *byte);
        if value.len() > field.len() {
            let mut long = Header::new_gnu();
            long.set_entry_type(long_type);
            long.set_mode(0o644);
            long.set_size(value.len() as u64 + 1);
            append(builder, long, b"././@LongLink", &[], &[value, b"\0"].concat())?;
        }
    }
    header.set_cksum();
    builder.append(&header, data)
}

/// A step of extraction that waits until all the files have been written.
enum Deferred {
    Link(PathBuf),
    /// Sets a folder's time of modification.
    Folder(i64),
}
