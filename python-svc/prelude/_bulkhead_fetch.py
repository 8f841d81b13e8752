"""The fetch() builtin: one request through the gateway, whose refusal is an answer too."""

from __future__ import annotations

import http.client
import ipaddress
import os
import ssl
from urllib.parse import quote, urlsplit

SILENCE_SECONDS = 300
# Whatever may stand in a URL as it is.
PLAIN = "%/:?@!$&'()*+,;=[]"


class FinalResponse(http.client.HTTPResponse):
    """Skips each informational reply, where the library skips only a 100."""

    def _read_status(self) -> tuple[str, int, str]:
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if 102 <= status < 200 else status, reason


def fetch(
    url: str, method: str, headers: dict[str, str] | None, body: str | bytes | None
) -> dict[str, object]:
    check_types(url, method, headers, body)
    parts = urlsplit(url)
    host = parts.hostname or ""
    if parts.scheme not in ("http", "https") or not host or is_local(host):
        raise OSError(f"access denied: {host or url}")
    authority = f"[{host}]" if ":" in host else host.encode("idna").decode()
    named = f"{authority}:{parts.port}" if parts.port else authority
    target = quote(parts.path or "/", PLAIN)
    if parts.query:
        target += "?" + quote(parts.query, PLAIN)
    sent = dict(headers or {})
    if "host" not in map(str.lower, sent):
        sent["Host"] = named

    proxy = urlsplit(os.environ.get("HTTPS_PROXY", ""))
    if proxy.hostname:
        connection = http.client.HTTPConnection(proxy.netloc, timeout=SILENCE_SECONDS)
    else:
        # The box captures a client that has lost the variables.
        port = parts.port or (443 if parts.scheme == "https" else 80)
        connection = http.client.HTTPConnection(host, port, timeout=SILENCE_SECONDS)
    try:
        connection.connect()
        if proxy.hostname and parts.scheme == "http":
            target = f"http://{named}{target}"
        elif proxy.hostname:
            # The library's own tunnel would throw the text of a refusal away.
            server = f"{authority}:{parts.port or 443}"
            request = f"CONNECT {server} HTTP/1.1\r\nHost: {server}\r\n\r\n"
            connection.sock.sendall(request.encode())
            with http.client.HTTPResponse(connection.sock) as tunnel:
                tunnel.begin()
                if tunnel.status != 200:
                    return answer(tunnel)
        if parts.scheme == "https":
            connection.sock = ssl.create_default_context().wrap_socket(
                connection.sock, server_hostname=host
            )
        payload = body.encode() if isinstance(body, str) else body
        connection.request(method.upper(), target, payload, sent)
        connection.response_class = FinalResponse
        return answer(connection.getresponse())
    except http.client.HTTPException as error:
        raise OSError(f"no reply from {host}: {error!r}") from error
    finally:
        connection.close()


def check_types(url: object, method: object, headers: object, body: object) -> None:
    if not isinstance(url, str) or not isinstance(method, str):
        raise TypeError("fetch() takes its url and its method as str")
    if headers is not None and not (
        isinstance(headers, dict)
        and all(isinstance(text, str) for pair in headers.items() for text in pair)
    ):
        raise TypeError("fetch() takes its headers as a dict of str")
    if body is not None and not isinstance(body, (str, bytes)):
        raise TypeError("fetch() takes its body as str or bytes")


def is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_link_local or address.is_unspecified


def answer(response: http.client.HTTPResponse) -> dict[str, object]:
    headers: dict[str, str] = {}
    for name, value in response.getheaders():
        name = name.lower()
        between = "\n" if name == "set-cookie" else ", "
        headers[name] = headers[name] + between + value if name in headers else value
    text = response.read().decode(response.msg.get_content_charset("utf-8"), "replace")
    return {"status": response.status, "headers": headers, "body": text}
