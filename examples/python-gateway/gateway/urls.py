"""Where a request goes, in the canonical form that is both decided and sent."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv6Address

from refusal import Refusal

_AUTHORITY = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*)\.?)"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)
_UNRESERVED = re.compile(r"[\w.~-]", re.ASCII)


@dataclass(frozen=True)
class Origin:
    host: str
    port: int
    tls: bool

    @classmethod
    def parse(cls, authority: str, *, tls: bool) -> "Origin":
        parts = _AUTHORITY.fullmatch(authority.lower())
        try:
            if parts is None:
                raise ValueError
            host = parts["name"] or str(IPv6Address(parts["ipv6"]))
            port = int(parts["port"] or (443 if tls else 80))
            if len(host) > 253 or not 0 < port < 65536:
                raise ValueError
        except ValueError:
            raise Refusal(400, "the host or the port is malformed") from None
        return cls(host, port, tls)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"


@dataclass(frozen=True)
class Target:
    origin: Origin
    path: str
    # The query with its `?`, or an empty text.
    query: str

    @classmethod
    def parse(cls, text: str, tunnel: Origin | None) -> "Target":
        """Takes a path inside a tunnel, and an absolute URL outside one."""
        if tunnel:
            origin, rest = tunnel, text
        elif url := re.fullmatch(r"(?i:http)://([^/?]*)/?(.*)", text):
            origin, rest = Origin.parse(url[1], tls=False), "/" + url[2]
        else:
            raise Refusal(400, "the gateway takes an http:// URL, or CONNECT")
        path, mark, query = rest.partition("?")
        if "#" in rest or not path.startswith("/"):
            raise Refusal(400, "the path is malformed")
        return cls(origin, normalise(path), mark + query)

    def is_among(self, destinations: Iterable[str]) -> bool:
        """Whether it matches one of these `destinations` of the config."""
        return any(map(self._matches, destinations))

    def _matches(self, destination: str) -> bool:
        authority, slash, path = destination.partition("/")
        wanted = Origin.parse(authority.removeprefix("*."), tls=True)
        ports = (wanted.port,) if re.search(r":\d+$", authority) else (443, 80)
        if authority.startswith("*."):
            host_matches = self.origin.host.endswith("." + wanted.host)
        else:
            host_matches = self.origin.host == wanted.host
        if not host_matches or self.origin.port not in ports:
            return False
        path = normalise(slash + path).rstrip("/")
        if path.startswith("/*/"):
            return self.path.endswith(path.removeprefix("/*"))
        return f"{self.path}/".startswith(f"{path}/")


def normalise(path: str) -> str:
    def unescape(escape: re.Match[str]) -> str:
        character = chr(int(escape[1], 16))
        return character if _UNRESERVED.match(character) else escape[0].upper()

    # Some servers read a backslash as a slash.
    if re.search(r"%(?![0-9A-Fa-f]{2})|\\", path):
        raise Refusal(400, "the path has a backslash or a malformed escape")
    path = re.sub("%(..)", unescape, path)
    # A web server resolves these, but to an object store they are part of the key.
    if {".", ".."} & set(path.split("/")):
        raise Refusal(400, "the path has a `.` or `..` segment; write it without")
    return path or "/"
