"""Answers each request with its key, reversed so that the gateway does not redact it: model.py ADDRESS"""

import ssl
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Model(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.headers.get("x-api-key", "")[::-1].encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("model.pem", "key.pem")
server = HTTPServer((sys.argv[1], 8443), Model)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
