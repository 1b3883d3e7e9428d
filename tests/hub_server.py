"""A loopback stand-in for the Hub and its file server, with faults that a test can queue."""

import hashlib
import mmap
import re
import threading
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"
URL_TEMPLATE = "/{repo_id}/resolve/{revision}/{filename}"

_HASHED = 16 << 20  # for an ETag, so that files of many gigabytes can be served


class Site:
    """`/OWNER/REPO/resolve/REVISION/FILE` on `hub` redirects to `/FILE` on `files`, another port.

    Each request to `files` takes the next of `faults`, which is None, a status code, or one of
    "ignore-range", "wrong-range", "gzip", "html", "hang-up", "drop", "stall", or a function.
    Each request to `hub` takes the next of `hub_faults`: None, or a status code and headers.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.faults, self.hub_faults = deque(), deque()
        self.etags = True
        self.lapsed = 0  # the links that the hub signed up to this request are refused
        self.token = None  # the one that the hub demands
        self.stated = {}  # the sha256 that the hub claims, by file name
        self.sent = 0
        self.ranges = []  # (file name, start, end) of every range that was served
        self.hub_requests, self.file_requests = [], []  # (path, headers)
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.hub = self.files = ""

    def url(self, name: str) -> str:
        return f"{self.files}/{quote(name)}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    site: Site

    def log_message(self, *_) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def answer(self, status: int, headers=None, body=b"", length=None) -> None:
        self.site.sent += len(body)  # first, since a client may be done once it has the headers
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class _Hub(_Handler):
    def do_GET(self) -> None:
        site = self.site
        site.hub_requests.append((self.path, self.headers))
        match = re.fullmatch(r"/owner/repo/resolve/[^/]+/(.+)", self.path)
        if site.hub_faults and (fault := site.hub_faults.popleft()):
            self.answer(*fault)
        elif site.token and self.headers["Authorization"] != f"Bearer {site.token}":
            self.answer(401)
        elif not match:
            self.answer(404)
        else:
            link = f"{site.files}/{match[1]}?sig={len(site.hub_requests)}"
            headers = {"Location": link, "X-Repo-Commit": COMMIT}
            if match[1] in site.stated:
                headers["X-Linked-Etag"] = f'"{site.stated[match[1]]}"'
            self.answer(302, headers)


def _mapped(path: Path) -> memoryview:
    if path.stat().st_size <= _HASHED:
        return memoryview(path.read_bytes())
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class _Files(_Handler):
    def do_GET(self) -> None:
        site = self.site
        site.file_requests.append((self.path, self.headers))
        fault = site.faults.popleft() if site.faults else None
        if callable(fault):
            fault()
        path = site.folder / unquote(urlsplit(self.path).path[1:])
        self.close_connection = fault in ("hang-up", "drop", "stall")
        signed = re.search(r"sig=(\d+)", self.path)
        if signed and int(signed[1]) <= site.lapsed:
            self.answer(403)
        elif isinstance(fault, int):
            self.answer(fault, {"Retry-After": 1} if fault == 429 else {})
        elif fault == "html":
            self.answer(200, {"Content-Type": "text/html"}, b"<html>Sign in</html>")
        elif not path.is_file():
            self.answer(404)
        elif fault == "ignore-range":
            self.answer(200, body=path.read_bytes())
        elif fault != "hang-up":
            self.send_range(_mapped(path), fault)

    def send_range(self, data: memoryview, fault) -> None:
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        first += fault == "wrong-range"
        body = data[first : last + 1]
        self.site.ranges.append((unquote(urlsplit(self.path).path[1:]), first, first + len(body)))
        headers = {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}"}
        if self.site.etags:
            headers["ETag"] = f'"{hashlib.sha1(data[:_HASHED]).hexdigest()}"'
        if fault == "gzip":
            headers["Content-Encoding"] = "gzip"
        part = body[: len(body) // 2] if fault in ("drop", "stall") else body
        self.answer(206 if body else 416, headers, part, len(body))
        if fault == "stall":
            self.site.stalled.set()
            self.site.closing.wait(60)


@contextmanager
def serving(folder: Path):
    site = Site(folder)
    servers = [
        ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (handler,), {"site": site}))
        for handler in (_Hub, _Files)
    ]
    site.hub, site.files = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield site
    finally:
        site.closing.set()
        for server in servers:
            server.shutdown()
            server.server_close()
