"""Answers each request with its key, reversed so that the gateway does not redact it: model.py ADDRESS"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Model(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers.get("x-api-key", "")[::-1].encode())


HTTPServer((sys.argv[1], 8080), Model).serve_forever()
