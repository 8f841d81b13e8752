"""Gives bashkit's CPython live streams, fetch() and the text of denials, and runs its command line.

The host is the Rust code in mod.rs, which serves the paths in /dev/bulkhead. written.rs
explains stand-ins. This file is compiled on each start, so it is kept short.
"""

import atexit
import builtins
import errno
import io
import os
import sys
import weakref

import _bashkit
import _bashkit_boot as boot

raw_open, raw_read, raw_write, raw_close = os.open, os.read, os.write, os.close
raw_stat, raw_mkdir, raw_rename, raw_access = os.stat, os.mkdir, os.replace, os.access
raw_scandir, raw_fstat, raw_truncate = os.scandir, os.fstat, os.ftruncate
plain_open = io.open
# The file objects to flush at exit.
writing = weakref.WeakSet()
# For each descriptor that writes: the number of its stand-in, and whether it only appends.
stand_ins: dict[int, tuple[int, bool]] = {}
# The name that each other descriptor was last opened by.
names: dict[int, bytes] = {}
# The descriptors with writes that the real file does not have yet.
unsynced: set[int] = set()
# A digit for each standard stream, which is 1 for a terminal.
terminals = sys.argv.pop(1)
STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}


def ask(channel):
    """Makes a request of the host, by reading a virtual file."""
    with plain_open("/dev/bulkhead/" + channel, "rb", 0) as answer:
        return answer.read()


def ask_about_path(channel, number, path):
    path = os.path.join(os.getcwdb(), os.fsencode(path))
    try:
        return ask(f"{channel}/{number}/{path.hex('/', 64)}")
    except OSError as error:
        error.filename = os.fsdecode(path)
        raise


def stat(path, *, dir_fd=None, follow_symlinks=True):
    """os.stat() with the file's mode, which WASI lacks."""
    if isinstance(path, int):
        return fstat(path)
    found = raw_stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
    if dir_fd is not None:
        return found
    try:
        mode = int(ask_about_path("stat", int(follow_symlinks), path))
    except OSError:
        return found
    return os.stat_result((mode, *found[1:]), found.__reduce__()[1][1])


def name_of(number):
    if number in stand_ins:
        return ask(f"path/{stand_ins[number][0]}")
    # An inode number here is a hash of the name.
    if number in names and raw_stat(names[number]).st_ino == raw_fstat(number).st_ino:
        return names[number]
    raise OSError(errno.ENOTSUP, "the portable engine does not know this file's name")


def fstat(number):
    found = raw_fstat(number)
    try:
        named = stat(name_of(number))
    except OSError:
        # No caller may copy a mode of 0 to another file.
        named = (found.st_mode | 0o600, *found[1:])
    else:
        if number in stand_ins and stand_ins[number][1]:
            return named
    return os.stat_result((*named[:3], *found[3:]), found.__reduce__()[1][1])


def lstat(path, *, dir_fd=None):
    return stat(path, dir_fd=dir_fd, follow_symlinks=False)


class Entry:
    """An os.DirEntry whose stat() has the mode."""

    def __init__(self, entry):
        self.entry = entry

    def __getattr__(self, name):
        return getattr(self.entry, name)

    def __fspath__(self):
        return self.entry.path

    def __repr__(self):
        return repr(self.entry)

    def stat(self, *, follow_symlinks=True):
        return stat(self.entry.path, follow_symlinks=follow_symlinks)


class Entries(map):
    def __enter__(self):
        return self

    def close(self, *_):
        pass

    __exit__ = close


def scandir(path="."):
    with raw_scandir(path) as entries:
        return Entries(
            lambda entry: entry if isinstance(path, int) else Entry(entry), [*entries]
        )


def access(path, mode, **options):
    return raw_access(path, mode, **options) and stat(path).st_mode >> 6 & mode == mode


def chmod(path, mode, *, follow_symlinks=True):
    ask_about_path("chmod", mode, name_of(path) if isinstance(path, int) else path)


def open_descriptor(path, flags, mode=0o777, *, dir_fd=None):
    """os.open(), which opens a stand-in in the place of a file to be written."""
    # WASI's O_RDONLY is not 0.
    flags |= 0 if flags & os.O_RDWR else os.O_RDONLY
    name = os.path.join(os.getcwdb(), os.fsencode(path))
    is_passed = name[:8] == b"/dev/fd/" and name[8:].isdigit() and int(name[8:]) > 2
    if is_passed and not flags & os.O_WRONLY:
        return raw_open(b"/dev/bulkhead/" + name[5:], flags)
    if dir_fd is not None or name.startswith((b"/dev/std", b"/dev/fd/", b"/dev/null")):
        return raw_open(path, flags, mode, dir_fd=dir_fd)
    if not flags & (os.O_WRONLY | os.O_CREAT):
        number = raw_open(path, flags)
        forget(number)
        names[number] = name
        return number
    if not flags & os.O_CREAT or not os.fspath(path):
        raw_stat(path)
    elif flags & os.O_EXCL and os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "File exists", path)
    appends = bool(flags & os.O_APPEND)
    only_appends = appends and not flags & os.O_RDONLY
    # These bits are EMPTIES, APPENDS and LOADS in written.rs.
    how = bool(flags & os.O_TRUNC) | appends << 1 | (not only_appends) << 2
    if flags & os.O_EXCL:
        how |= 1
    try:
        stand_in = int(ask_about_path("open", how << 12 | mode & 0o7777, path))
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    kept = flags & (os.O_RDWR | os.O_APPEND)
    number = raw_open(f"/dev/bulkhead/file/{stand_in}", kept)
    # Something else may have closed this descriptor's last file.
    forget(number)
    stand_ins[number] = stand_in, only_appends
    return number


def send(channel, data):
    # The host is given a file's bytes when the file is closed.
    file = raw_open("/dev/bulkhead/" + channel, os.O_WRONLY | os.O_TRUNC)
    length = raw_write(file, data)
    raw_close(file)
    return length


def write_through(number, data):
    size = raw_fstat(number).st_size
    length = raw_write(number, data)
    end = os.lseek(number, 0, os.SEEK_CUR)
    send(f"add/{stand_ins[number][0]}/{end - length}", data)
    # A write that does not extend the file rewrites all of it, so for a large file that
    # is put off.
    if end - length != size:
        unsynced.add(number)
        if size < 1 << 16:
            sync()
    return length


def truncate(number, length):
    if number in stand_ins and stand_ins[number][1]:
        ask(f"cut/{stand_ins[number][0]}/{length}")
    else:
        raw_truncate(number, length)
        os.fsync(number)


def forget(number):
    if number in stand_ins:
        ask(f"close/{stand_ins.pop(number)[0]}")


def close(number):
    try:
        raw_close(number)
    finally:
        forget(number)


class File(io.FileIO):
    """A file whose writes reach the host as they are made."""

    owned = None

    def write(self, data):
        if self.writable() and self.fileno() in stand_ins:
            return write_through(self.fileno(), data)
        return super().write(data)

    def tell(self):
        if stand_ins.get(self.fileno(), (0, False))[1]:
            return fstat(self.fileno()).st_size
        return super().tell()

    def seek(self, *args):
        super().seek(*args)
        return self.tell()

    def truncate(self, size=None):
        size = self.tell() if size is None else size
        truncate(self.fileno(), size)
        return size

    def close(self):
        number, self.owned = self.owned, None
        try:
            super().close()
        finally:
            forget(number)


def open_file(file, mode, buffering, encoding, errors, newline, closefd, opener):
    """io.open() for a mode that writes."""
    is_binary = "b" in mode
    if is_binary and ("t" in mode or (encoding, errors, newline) != (None,) * 3):
        raise ValueError("binary mode takes no encoding, errors or newline")
    if buffering == 0 and not is_binary:
        raise ValueError("can't have unbuffered text I/O")
    file = file if isinstance(file, int) else os.fspath(file)
    opener = opener or (lambda path, flags: open_descriptor(path, flags, 0o666))
    opened = raw = File(file, mode.replace("t", ""), closefd, opener)
    raw.owned = raw.fileno() if closefd else None
    if buffering:
        kind = io.BufferedRandom if "+" in mode else io.BufferedWriter
        opened = kind(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    if not is_binary:
        opened = io.TextIOWrapper(opened, encoding, errors, newline, buffering == 1)
        opened.mode = mode
    writing.add(opened)
    return opened


def mkdir(path, mode=0o777, *, dir_fd=None):
    raw_mkdir(path, mode, dir_fd=dir_fd)
    if mode != 0o777 and dir_fd is None:
        chmod(path, mode & ~int(ask("umask")))


def sync():
    """Hands over the changes in the middle of large files."""
    for number in [*stand_ins]:
        if number in unsynced:
            unsynced.discard(number)
            os.fsync(number)


def flush_all():
    for file in [*writing]:
        try:
            file.flush()
        except ValueError:
            pass  # It is closed or detached.


def rename(*args, **options):
    sync()
    raw_rename(*args, **options)


class Stream(io.RawIOBase):
    unread = b""

    def __init__(self, number):
        self.number = number
        self.name = ("<stdin>", "<stdout>", "<stderr>")[number]

    def fileno(self):
        return self.number

    def isatty(self):
        return terminals[self.number] == "1"

    def readable(self):
        return self.number == 0

    def writable(self):
        return self.number != 0

    def readinto(self, buffer):
        data = read(0, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data):
        return write(self.number, data)


def read(number, length):
    if number != 0:
        return raw_read(number, length)
    data = Stream.unread or ask("input")
    Stream.unread = data[length:]
    return data[:length]


def write(number, data):
    if number not in (1, 2):
        return (write_through if number in stand_ins else raw_write)(number, data)
    try:
        return send(str(number), data)
    except OSError:
        raise BrokenPipeError(errno.EPIPE, "Broken pipe") from None


def stream(number, mode="", eager=False):
    raw = Stream(number)
    binary = io.BufferedWriter(raw) if number else io.BufferedReader(raw)
    if "b" in mode:
        return binary
    errors = "backslashreplace" if number == 2 else "surrogateescape"
    eager = eager or number == 2 or raw.isatty()
    return io.TextIOWrapper(binary, "utf-8", errors, "\n", line_buffering=eager)


def with_denial_text(function):
    """Wraps a file function so that its PermissionError has the policy's message."""

    def call(*args, **options):
        try:
            return function(*args, **options)
        except PermissionError as error:
            error.strerror = ask("denial").decode() or error.strerror
            error.__traceback__ = None
            raise

    # This is an instance, so that a class which keeps it does not bind it as a method.
    return type(function.__name__, (), {"__call__": staticmethod(call)})()


def open(
    file,
    mode="r",
    buffering=-1,
    encoding=None,
    errors=None,
    newline=None,
    closefd=True,
    opener=None,
):
    number = STREAMS.get(file) if isinstance(file, str) else file
    if isinstance(number, int) and number in (0, 1, 2):
        return stream(number, mode, eager=True)
    options = mode, buffering, encoding, errors, newline, closefd
    if {*mode} & {*"wax+"}:
        return open_file(file, *options, opener)
    sync()
    return plain_open(file, *options, opener or open_descriptor)


def fetch(url, method="GET", headers=None, body=None):
    """One request through the gateway, whose refusal is an answer too."""
    import ipaddress
    from urllib.parse import quote, urlsplit

    if not isinstance(url, str) or not isinstance(method, str):
        raise TypeError("fetch() takes its url and its method as str")
    headers = {} if headers is None else headers
    if not isinstance(headers, dict) or not all(
        isinstance(text, str) for pair in headers.items() for text in pair
    ):
        raise TypeError("fetch() takes its headers as a dict of str")
    if body is not None and not isinstance(body, (str, bytes)):
        raise TypeError("fetch() takes its body as str or bytes")
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        address = ipaddress.ip_address(host)
        is_local = (
            address.is_loopback or address.is_link_local or address.is_unspecified
        )
    except ValueError:
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
    if parts.scheme not in ("http", "https") or not host or is_local:
        raise OSError(f"access denied: {host or url}")
    payload = body.encode() if isinstance(body, str) else body
    url = quote(url, "%/:?@!$&'()*+,;=[]#")
    status, pairs, content = _bashkit.http(
        method.upper(), url, [*headers.items()], payload, 300.0
    )
    joined = {}
    for name, value in pairs:
        name = name.lower()
        between = "\n" if name == "set-cookie" else ", "
        joined[name] = joined[name] + between + value if name in joined else value
    charset = (
        joined.get("content-type", "").partition("charset=")[2].split(";")[0].strip('"')
    )
    text = content.decode(charset or "utf-8", "replace")
    return {"status": status, "headers": joined, "body": text}


def refuse(what):
    write(
        2,
        f"bulkhead: python3: {what} is not supported by the portable engine\n".encode(),
    )
    raise SystemExit(2)


def without_own_frames(traceback):
    frames = []
    while traceback:
        if traceback.tb_frame.f_code.co_filename not in OWN_FILES:
            frames.append(traceback)
        traceback = traceback.tb_next
    for frame in reversed(frames):
        frame.tb_next, traceback = traceback, frame
    return traceback


# The rest parses Python's command line, installs the functions above, and runs it.
OWN_FILES = ("<bulkhead>", "<frozen runpy>", boot.main.__code__.co_filename)
args = sys.argv[1:]
try:
    mode, value, rest, flags = boot._parse(args)
except boot._UsageError as error:
    refuse(str(error))
given = args[: len(args) - len(rest) - (mode != "stdin" or value == "-")]
letters = "".join(
    word.split("c")[0].split("m")[0]
    for word in given
    if word[:1] == "-" and word[1:2] not in "-WX"
)
for letter in "iO":
    if letter in letters:
        refuse(f"the option -{letter}")

unbuffered = "u" in letters or bool(os.environ.get("PYTHONUNBUFFERED"))
sys.stdin = sys.__stdin__ = stream(0)
sys.stdout = sys.__stdout__ = stream(1, eager=unbuffered)
sys.stderr = sys.__stderr__ = stream(2)
os.read, os.write, os.open, os.mkdir = read, write, open_descriptor, mkdir
os.stat, os.lstat, os.access, os.chmod = stat, lstat, access, chmod
os.rename = os.replace = rename
os.scandir = scandir
os.close, os.fstat, os.ftruncate, os.fchmod = close, fstat, truncate, chmod
atexit.register(flush_all)
builtins.open = io.open = with_denial_text(open)
builtins.fetch = fetch
for name in [
    "chmod",
    "listdir",
    "lstat",
    "mkdir",
    "open",
    "remove",
    "rename",
    "replace",
    "rmdir",
    "scandir",
    "stat",
    "symlink",
    "unlink",
]:
    setattr(os, name, with_denial_text(getattr(os, name)))
del sys.path[0]
if "E" not in letters and "I" not in letters:
    sys.path[:0] = [
        os.path.abspath(it) for it in os.environ.get("PYTHONPATH", "").split(":") if it
    ]

try:
    if mode == "stdin" and terminals[0] == "1":
        refuse("the interactive prompt")
    status = boot._execute(mode, value, rest, flags)
except SystemExit:
    raise
except BaseException as error:  # noqa: BLE001
    boot._flush()
    error.__traceback__ = without_own_frames(error.__traceback__)
    sys.excepthook(type(error), error, error.__traceback__)
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
raise SystemExit(status)
