"""Puts a secret into a request, and takes it out of the reply."""

import json
import re
from urllib.parse import quote, quote_plus

import bulkhead_pb2 as pb
from headers import Headers, is_compressed, values, without
from refusal import HardDeny, Refusal


def check(
    route: pb.EgressSetup.Route, caller: str, tls: bool, headers: Headers
) -> None:
    """Raises `HardDeny` unless this request may have the route's secret."""
    carried = values(headers, route.header.lower().encode())
    expected = (route.prefix + route.placeholder).encode()
    if not tls:
        reason = "which is not sent without TLS"
    elif route.holders and caller not in route.holders:
        reason = "whose `secret.holders` does not name this caller"
    elif carried != [expected] and not route.inject_always:
        reason = f"whose placeholder is not in the header {route.header}"
    else:
        return
    raise HardDeny("credential", f"has the credential [{route.name}], {reason}")


def inject(route: pb.EgressSetup.Route, headers: Headers) -> Headers:
    name = route.header.lower().encode()
    return [
        *without(headers, name, b"accept-encoding"),
        (name, (route.prefix + route.secret).encode()),
        (b"accept-encoding", b"identity"),
    ]


class Scrubber:
    """Replaces a secret, and its URL and JSON encodings, in one reply."""

    def __init__(self, secret: str) -> None:
        in_json = json.dumps(secret)[1:-1]
        in_url = {quote(secret), quote(secret, safe=""), quote_plus(secret)}
        lowered = {re.sub("%..", lambda escape: escape[0].lower(), s) for s in in_url}
        forms = {secret, in_json, in_json.replace("/", "\\/"), *in_url, *lowered}
        self._copies = sorted((s.encode() for s in forms), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._copies)))
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(b"[REDACTED]", data)

    def headers(self, headers: Headers) -> Headers:
        if is_compressed(headers):
            raise Refusal(403, "the reply is compressed, and could hide the secret")
        return [
            (name, self.whole(value))
            for name, value in without(headers, b"content-length")
            if not any(copy.lower() in name for copy in self._copies)
        ]

    def feed(self, data: bytes) -> bytes:
        """Holds back only an ending that could begin a copy, so that a stream is not delayed."""
        *finished, rest = self._pattern.split(self._held + data)
        start = max(len(rest) - len(self._copies[0]), 0)
        while not any(copy.startswith(rest[start:]) for copy in self._copies):
            start += 1
        self._held = rest[start:]
        return b"[REDACTED]".join([*finished, rest[:start]])

    def finish(self) -> bytes:
        return self._held
