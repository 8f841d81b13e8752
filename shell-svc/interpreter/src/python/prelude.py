"""Gives bashkit's CPython live streams, fetch() and the text of denials, and runs its command line.

It is compiled on each start, so it is kept short.
"""

import builtins
import errno
import io
import os
import sys

import _bashkit
import _bashkit_boot as boot

raw_open, raw_read, raw_write, raw_close = os.open, os.read, os.write, os.close
plain_open = io.open
terminals = sys.argv.pop(1)
STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}


def ask(channel):
    with plain_open("/dev/bulkhead/" + channel, "rb", 0) as answer:
        return answer.read()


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
        return raw_write(number, data)
    # The host is given a file's bytes when the file is closed.
    file = raw_open(f"/dev/fd/{number}", os.O_WRONLY | os.O_TRUNC)
    length = raw_write(file, data)
    try:
        raw_close(file)
    except OSError:
        raise BrokenPipeError(errno.EPIPE, "Broken pipe") from None
    return length


def stream(number, mode="", eager=False):
    raw = Stream(number)
    binary = io.BufferedWriter(raw) if number else io.BufferedReader(raw)
    if "b" in mode:
        return binary
    errors = "backslashreplace" if number == 2 else "surrogateescape"
    eager = eager or number == 2 or raw.isatty()
    return io.TextIOWrapper(binary, "utf-8", errors, "\n", line_buffering=eager)


def explained(function):
    def call(*args, **options):
        try:
            return function(*args, **options)
        except PermissionError as error:
            error.strerror = ask("denial").decode() or error.strerror
            error.__traceback__ = None
            raise

    # An instance, so that a class which keeps it does not bind it as a method.
    return type(function.__name__, (), {"__call__": staticmethod(call)})()


def open(file, mode="r", *args, **options):
    number = STREAMS.get(file) if isinstance(file, str) else file
    if isinstance(number, int) and number in (0, 1, 2):
        return stream(number, mode, eager=True)
    opened = plain_open(file, mode, *args, **options)
    if "w" in mode:
        # Or a refusal would come only with close(), whose errors few scripts see.
        try:
            os.fsync(opened.fileno())
        except OSError as error:
            error.filename = file
            raise
    return opened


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
        is_local = address.is_loopback or address.is_link_local or address.is_unspecified
    except ValueError:
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
    if parts.scheme not in ("http", "https") or not host or is_local:
        raise OSError(f"access denied: {host or url}")
    payload = body.encode() if isinstance(body, str) else body
    url = quote(url, "%/:?@!$&'()*+,;=[]#")
    status, pairs, content = _bashkit.http(method.upper(), url, [*headers.items()], payload, 300.0)
    joined = {}
    for name, value in pairs:
        name = name.lower()
        between = "\n" if name == "set-cookie" else ", "
        joined[name] = joined[name] + between + value if name in joined else value
    charset = joined.get("content-type", "").partition("charset=")[2].split(";")[0].strip('"')
    try:
        text = content.decode(charset or "utf-8", "replace")
    except LookupError:
        text = content.decode("utf-8", "replace")
    return {"status": status, "headers": joined, "body": text}


def refuse(what):
    write(2, f"bulkhead: python3: {what} is not supported by the portable engine\n".encode())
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


OWN_FILES = ("<bulkhead>", "<frozen runpy>", boot.main.__code__.co_filename)
args = sys.argv[1:]
try:
    mode, value, rest, flags = boot._parse(args)
except boot._UsageError as error:
    refuse(str(error))
given = args[: len(args) - len(rest) - (mode != "stdin" or value == "-")]
letters = "".join(word.split("c")[0].split("m")[0] for word in given if word[:1] == "-" and word[1:2] not in "-WX")
for letter in "iO":
    if letter in letters:
        refuse(f"the option -{letter}")

unbuffered = "u" in letters or bool(os.environ.get("PYTHONUNBUFFERED"))
sys.stdin = sys.__stdin__ = stream(0)
sys.stdout = sys.__stdout__ = stream(1, eager=unbuffered)
sys.stderr = sys.__stderr__ = stream(2)
os.read, os.write = read, write
builtins.open = io.open = explained(open)
builtins.fetch = fetch
for name in "listdir lstat mkdir open remove rename replace rmdir scandir stat symlink unlink".split():
    setattr(os, name, explained(getattr(os, name)))
del sys.path[0]
if "E" not in letters and "I" not in letters:
    sys.path[:0] = [os.path.abspath(it) for it in os.environ.get("PYTHONPATH", "").split(":") if it]

try:
    if mode == "stdin" and terminals[0] == "1":
        refuse("the interactive prompt")
    status = boot._execute(mode, value, rest, flags)
except SystemExit:
    raise
except BaseException as error:
    boot._flush()
    error.__traceback__ = without_own_frames(error.__traceback__)
    sys.excepthook(type(error), error, error.__traceback__)
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
raise SystemExit(status)
