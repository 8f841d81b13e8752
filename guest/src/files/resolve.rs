//! Follows `..` and symbolic links across the checkpoint's roots and the sandbox's own files.

use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

const MAX_LINKS: usize = 40;

/// What a walk needs to know about the roots that the files checkpoint governs.
pub trait GovernedRoots {
    fn roots(&self) -> &[PathBuf];

    /// Returns the first link in the path of this governed folder, and its target.
    fn governed_link(&self, path: &Path) -> io::Result<Option<(PathBuf, PathBuf)>>;

    fn governs(&self, path: &Path) -> bool {
        self.roots().iter().any(|root| path.starts_with(root))
    }

    /// Whether a root lies below this folder. If so it exists, though the sandbox may not show it.
    fn is_above_a_root(&self, path: &Path) -> bool {
        self.roots().iter().any(|root| root.starts_with(path) && root != path)
    }
}

/// Resolves the paths of one call, and counts their links so that a loop ends.
#[derive(Default)]
pub struct Walk {
    links: usize,
}

impl Walk {
    /// Takes out `.`, `..` and each link outside the roots. A link in a root stays unless `..`
    /// follows it: the checkpoint reports it, so the usual call costs one message.
    pub fn normalize(
        &mut self,
        governed_roots: &impl GovernedRoots,
        path: &Path,
        follow: bool,
    ) -> io::Result<PathBuf> {
        if !path.is_absolute() {
            return Err(Errno::NOENT.into());
        }
        let mut path = path.to_owned();
        'again: loop {
            let mut done = PathBuf::from("/");
            let mut rest = path.components();
            while let Some(component) = rest.next() {
                let link = match component {
                    Component::ParentDir if governed_roots.governs(&done) => {
                        governed_roots.governed_link(&done)?
                    }
                    Component::Normal(name) => {
                        done.push(name);
                        let is_last = rest.clone().next().is_none();
                        let is_local = !governed_roots.governs(&done)
                            && !governed_roots.is_above_a_root(&done);
                        if is_local && (follow || !is_last) {
                            local_link(&done, is_last)?
                        } else {
                            None
                        }
                    }
                    _ => None,
                };
                if let Some((link, target)) = link {
                    let mut next = self.follow_link(&done, &link, &target)?;
                    if component == Component::ParentDir {
                        next.push(component);
                    }
                    next.extend(rest);
                    path = next;
                    continue 'again;
                }
                if component == Component::ParentDir {
                    done.pop();
                }
            }
            return Ok(done);
        }
    }

    /// Returns `path` with `target` in the place of `link`.
    pub fn follow_link(&mut self, path: &Path, link: &Path, target: &Path) -> io::Result<PathBuf> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        }
        let rest = path.strip_prefix(link).map_err(|_| Errno::IO)?;
        let mut next = link.parent().unwrap_or(link).join(target);
        next.extend(rest);
        Ok(next)
    }
}

/// If this file of the sandbox's own is a link, returns its path and its target.
fn local_link(path: &Path, is_last: bool) -> io::Result<Option<(PathBuf, PathBuf)>> {
    match path.symlink_metadata() {
        Ok(found) if found.is_symlink() => Ok(Some((path.to_owned(), path.read_link()?))),
        Ok(found) if !is_last && !found.is_dir() => Err(Errno::NOTDIR.into()),
        Err(error) if !is_last && error.kind() == io::ErrorKind::NotFound => Err(error),
        // Seatbelt may hide a folder and show what is in it.
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Disk(Vec<PathBuf>);

    impl GovernedRoots for Disk {
        fn roots(&self) -> &[PathBuf] {
            &self.0
        }

        fn governed_link(&self, path: &Path) -> io::Result<Option<(PathBuf, PathBuf)>> {
            let link = path.ancestors().filter(|above| above.is_symlink()).last();
            match link {
                Some(link) => Ok(Some((link.to_owned(), link.read_link()?))),
                None => path.metadata().map(|_| None),
            }
        }
    }

    #[test]
    fn a_walk_ends_where_the_kernel_does() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..40 {
            let folder = tempfile::tempdir().unwrap();
            let top = folder.path().canonicalize().unwrap();
            let words = ["root", "own", "a", "l", "m", "..", "."];
            let mut route = |most| -> PathBuf {
                (0..random.usize(1..most)).map(|_| random.choice(words).unwrap()).collect()
            };
            let folders = ["root", "own", "root/a", "own/a"];
            folders.iter().for_each(|name| std::fs::create_dir(top.join(name)).unwrap());
            for name in folders {
                std::os::unix::fs::symlink(route(4), top.join(name).join("l")).unwrap();
                std::os::unix::fs::symlink(top.join(route(3)), top.join(name).join("m")).unwrap();
            }
            let disk = Disk(vec![top.join("root")]);
            for index in 0..300 {
                let start = top.join(folders[index % 4]).join(route(5));
                let mut walk = Walk::default();
                let mut path = start.clone();
                let walked = (|| loop {
                    path = walk.normalize(&disk, &path, true)?;
                    match disk.governed_link(&path)? {
                        Some((link, target)) => path = walk.follow_link(&path, &link, &target)?,
                        None => return io::Result::Ok(path.clone()),
                    }
                })();
                assert_eq!(walked.ok(), start.canonicalize().ok(), "{start:?}");
            }
        }
    }
}
