//! Stored content, found by its hash.
//!
//! Small content is appended to the run's pack, since making a file for each would double the cost of a change. Large
//! content gets a file of its own, which shares its blocks with the original where the filesystem can do that.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ring::digest::{Context, Digest, SHA256};

use crate::record::Hash;
use crate::store::{INDEX, PACK, Store, open_private};

/// A hash, and then an offset and a length in the pack.
pub(crate) const INDEX_ENTRY_BYTES: usize = 48;

/// Where one piece of content lies in a pack.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Extent {
    offset: u64,
    pub length: u64,
}

/// The pack that a run appends to.
pub(crate) struct Pack {
    pub data: Arc<File>,
    pub index: Arc<File>,
    data_length: u64,
    index_length: u64,
}

/// Reads the content of one or more stores.
pub struct Objects {
    stores: Vec<Store>,
    packs: Vec<PathBuf>,
    /// The number of each piece's pack, and its place there.
    packed: HashMap<Hash, (usize, Extent)>,
}

pub fn hash_of(bytes: &[u8]) -> Hash {
    as_hash(ring::digest::digest(&SHA256, bytes))
}

/// The hash of at most the first `size` bytes. The file's position stays.
pub(crate) fn hash_of_file(file: &File, size: u64) -> io::Result<Hash> {
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; 256 << 10];
    let mut offset = 0;
    loop {
        let count = (file.read_at(&mut buffer, offset)? as u64).min(size - offset);
        match buffer.get(..count as usize) {
            Some(bytes @ [_, ..]) => context.update(bytes),
            _ => return Ok(as_hash(context.finish())),
        }
        offset += count;
    }
}

fn as_hash(digest: Digest) -> Hash {
    digest.as_ref().try_into().unwrap_or_default()
}

/// The content of a run's pack. An entry that a crash has left without its content is left out.
pub(crate) fn read_index(run_folder: &Path) -> io::Result<Vec<(Hash, Extent)>> {
    let bytes = match fs::read(run_folder.join(INDEX)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let pack_length = run_folder.join(PACK).metadata().map_or(0, |pack| pack.len());
    let parse = |entry: &[u8; INDEX_ENTRY_BYTES]| {
        let (hash, rest) = entry.split_first_chunk()?;
        let offset = u64::from_le_bytes(*rest.first_chunk()?);
        let length = u64::from_le_bytes(*rest.last_chunk()?);
        (offset.checked_add(length)? <= pack_length).then_some((*hash, Extent { offset, length }))
    };
    Ok(bytes.as_chunks().0.iter().filter_map(parse).collect())
}

pub(crate) fn read_packed(pack: &File, extent: Extent) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; extent.length as usize];
    pack.read_exact_at(&mut bytes, extent.offset)?;
    Ok(bytes)
}

/// Copies the first `size` bytes to a new file. On Linux the kernel makes that a reflink where it can.
pub(crate) fn copy_to(source: &File, size: u64, path: &Path) -> io::Result<()> {
    #[cfg(target_os = "macos")]
    if rustix::fs::fclonefileat(source, rustix::fs::CWD, path, rustix::fs::CloneFlags::empty())
        .is_ok()
    {
        return fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600));
    }
    io::copy(&mut source.take(size), &mut open_private(path)?).map(drop)
}

impl Pack {
    pub fn open(run_folder: &Path) -> io::Result<Self> {
        let data = open_private(&run_folder.join(PACK))?;
        let index = open_private(&run_folder.join(INDEX))?;
        let data_length = data.metadata()?.len();
        let written = index.metadata()?.len();
        let index_length = written - written % INDEX_ENTRY_BYTES as u64;
        Ok(Self { data: data.into(), index: index.into(), data_length, index_length })
    }

    pub fn add(&mut self, hash: &Hash, bytes: &[u8]) -> io::Result<()> {
        let length = bytes.len() as u64;
        self.data.write_all_at(bytes, self.data_length)?;
        let entry = [hash.as_slice(), &self.data_length.to_le_bytes(), &length.to_le_bytes()];
        self.index.write_all_at(&entry.concat(), self.index_length)?;
        self.data_length += length;
        self.index_length += INDEX_ENTRY_BYTES as u64;
        Ok(())
    }
}

impl Objects {
    /// Sees what has been stored so far.
    pub fn open(stores: Vec<Store>) -> io::Result<Self> {
        let mut packs = Vec::new();
        let mut packed = HashMap::new();
        for store in &stores {
            for run in store.runs()? {
                let folder = store.run_folder(&run);
                let index = read_index(&folder)?.into_iter();
                packed.extend(index.map(|(hash, extent)| (hash, (packs.len(), extent))));
                packs.push(folder.join(PACK));
            }
        }
        Ok(Self { stores, packs, packed })
    }

    /// Fails unless the content is whole and still has its hash.
    pub fn read(&self, hash: &Hash) -> io::Result<Vec<u8>> {
        let packed = self.packed.get(hash);
        let bytes = match packed.and_then(|(pack, extent)| Some((self.packs.get(*pack)?, extent))) {
            Some((pack, extent)) => read_packed(&File::open(pack)?, *extent)?,
            None if *hash == hash_of(&[]) => Vec::new(),
            None => fs::read(self.own_file(hash)?)?,
        };
        if hash_of(&bytes) == *hash { Ok(bytes) } else { Err(damaged()) }
    }

    /// Like `read`, but does not hold large content in memory.
    pub fn copy(&self, hash: &Hash, into: &mut File) -> io::Result<()> {
        let Ok(path) = self.own_file(hash) else {
            return io::Write::write_all(into, &self.read(hash)?);
        };
        let mut object = File::open(path)?;
        if hash_of_file(&object, u64::MAX)? != *hash {
            return Err(damaged());
        }
        io::copy(&mut object, into).map(drop)
    }

    /// Streams the content. Large content is not checked.
    pub fn reader(&self, hash: &Hash) -> io::Result<Box<dyn Read>> {
        Ok(match self.own_file(hash) {
            Ok(path) => Box::new(File::open(path)?),
            Err(_) => Box::new(io::Cursor::new(self.read(hash)?)),
        })
    }

    fn own_file(&self, hash: &Hash) -> io::Result<PathBuf> {
        let mut paths = self.stores.iter().map(|store| store.object(hash));
        paths.find(|path| path.exists()).ok_or_else(damaged)
    }
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "its saved content is missing or damaged")
}
