"""Stands in for pay.example.com: takes every payment, and prints it."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Shop(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        print(self.rfile.read(int(self.headers["content-length"])).decode(), flush=True)
        self.send_response_only(200)
        self.end_headers()


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", 8402), Shop).serve_forever()
