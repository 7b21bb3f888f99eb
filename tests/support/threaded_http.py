"""An HTTP server in a thread of the test's own process, for the stand-ins."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class QuietHandler(BaseHTTPRequestHandler):
    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def reply(self, status, data, **headers):
        """A `_` in a header's name is sent as `-`."""
        self.send_response(status)
        for name, value in ({"Content_Length": len(data)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving_in_thread(handler, address="127.0.0.1", kind=ThreadingHTTPServer):
    """Yield the server, with its `url`."""
    with kind((address, 0), handler) as server:
        server.url = f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.socket.shutdown(socket.SHUT_RDWR)  # wakes its loop, which would otherwise wait out a poll
            server.shutdown()
