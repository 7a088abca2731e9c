"""A health check that asks the running server whether its own device works."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ulpscope.errors import InputError


def serve_health(port: int, check: Callable[[], str]) -> ThreadingHTTPServer:
    """Answer on loopback with what `check` returns, or with 503 if it raises `InputError`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                status, text = HTTPStatus.OK, check()
            except InputError as error:
                status, text = HTTPStatus.SERVICE_UNAVAILABLE, str(error)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

        def log_message(self, *_: Any) -> None:
            """A monitor asks every few seconds, which would flood the log."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        raise InputError(f"can't listen on --health-port {port}: {error}") from None
    threading.Thread(target=server.serve_forever, name="ulpscope-health", daemon=True).start()
    return server
