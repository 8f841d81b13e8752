"""Makes the call that each line names, and answers with a line that ends in its status."""

import errno
import os
import stat
import sys

held: dict[str, int] = {}


def describe(path: str) -> str:
    folder, _, name = path.rpartition(":")
    about = os.lstat(name, dir_fd=held.get(folder)) if name else os.fstat(held[folder])
    if stat.S_ISDIR(about.st_mode):
        return "folder"
    fields = about.st_size, about.st_mode, about.st_nlink, about.st_ino
    return " ".join(map(str, (*fields, about.st_mtime_ns)))


def write(path: str, flags: int, text: str) -> None:
    os.write(os.open(path, os.O_WRONLY | flags, 0o644), text.encode())


def change(verb: str, path: str, other: str) -> object:
    calls = {
        "read": lambda: os.read(os.open(path, os.O_RDONLY), 4096),
        "list": lambda: sorted(os.listdir(path)),
        "write": lambda: write(path, os.O_CREAT | os.O_TRUNC, other),
        "append": lambda: write(path, os.O_APPEND, other),
        "chmod": lambda: os.chmod(path, os.lstat(path).st_mode & 0o777 ^ 0o040),
        "remove": lambda: os.unlink(path),
        "mkdir": lambda: os.mkdir(path),
        "rmdir": lambda: os.rmdir(path),
        "move": lambda: os.rename(path, other),
        "link": lambda: os.link(path, other),
    }
    return calls[verb]()


def attempt(verb: str, path: str, other: str = "") -> str:
    try:
        return describe(path) if verb == "stat" else str(change(verb, path, other))
    except OSError as error:
        return errno.errorcode[error.errno or 0]


for line in sys.stdin:
    verb, *words = line.split()
    if verb == "stat":
        print(*(f"{path}={attempt(verb, path)}" for path in words), sep="\n")
    elif verb == "enter":
        os.chdir(words[0])
    elif verb in ("hold", "pin"):
        held[words[0]] = os.open(words[0], os.O_PATH if verb == "pin" else os.O_RDONLY)
    elif os.fork() == 0:
        # In a process of its own, no file counts as one that the caller has just made.
        print(f"{attempt(verb, *words)}.", flush=True)
        os._exit(0)
    else:
        os.wait()
    print("[0]", flush=True)
