"""An HTTPS server that adds as little as it can to a figure. It answers a GET with its path."""

import socket
import ssl
import threading
from contextlib import suppress


def serve(context: ssl.SSLContext, plain: socket.socket) -> None:
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError), context.wrap_socket(plain, server_side=True) as connection:
        request = b""
        while piece := connection.recv(65536):
            request += piece
            if request.endswith(b"\r\n\r\n"):
                path = request.split(b" ", 2)[1]
                head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(path)
                connection.sendall(head + path)
                request = b""


def main() -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            threading.Thread(target=serve, args=(context, listener.accept()[0])).start()


if __name__ == "__main__":
    main()
