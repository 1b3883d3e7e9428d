"""A loopback stand-in for the part of the Hub that huggingface_hub's own client talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.hub_server import COMMIT, URL_TEMPLATE

_API = re.compile(r"/api/models/owner/([^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
_FILE = re.compile(r"/owner/([^/]+)/(resolve)/([^/]+)/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_) -> None:
        pass

    def answer(self, status: int, body=b"", headers=None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def refuse(self, status: int, code: str) -> None:
        self.answer(status, headers={"X-Error-Code": code})

    def do_GET(self) -> None:
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if faults := hub.faults.get((self.command, path.rpartition("/")[2])):
            return self.answer(*faults.pop(0))
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.answer(404)
        name, verb, revision, inner = match.groups()
        root = hub.folder / name
        if not root.is_dir():
            return self.refuse(401, "RepoNotFound")
        if revision not in (None, "main", "v1", COMMIT):
            return self.refuse(404, "RevisionNotFound")
        if verb == "resolve" and name in hub.gated:
            return self.refuse(403, "GatedRepo")
        if not (place := root / (inner or "")).exists():
            return self.refuse(404, "EntryNotFound")
        if verb == "resolve":
            return self.send_file(place)
        rows = [
            {"type": "file", "path": str(p.relative_to(root)), "size": p.stat().st_size, "oid": ""}
            for p in place.rglob("*")
            if p.is_file()
        ]
        reply = rows if verb == "tree" else {"id": f"owner/{name}", "sha": COMMIT}
        return self.answer(200, json.dumps(reply).encode())

    do_HEAD = do_GET

    def send_file(self, path: Path) -> None:
        data = path.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if path.name in self.server.hub.stated:
            headers["X-Linked-Etag"] = f'"{self.server.hub.stated[path.name]}"'
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            part = data[(first := int(asked[1])) : int(asked[2]) + 1]
            self.server.hub.sent += len(part)
            span = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
            return self.answer(206, part, headers | {"Content-Range": span})
        if self.command == "GET":
            self.server.hub.fetched.append(path.name)
        return self.answer(200, data, headers)


@contextmanager
def serving(place: Path):
    """Make this process's Hub one that serves `folder`/NAME as owner/NAME, with an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    url = f"http://127.0.0.1:{server.server_port}"
    server.hub = hub = SimpleNamespace(
        url=url, folder=place / "hub", cache=place / "cache", gated=set(), requests=[], fetched=[]
    )
    hub.faults = {}  # by method and the path's last part, a list of status, body and headers
    hub.stated, hub.sent = {}, 0  # the sha256 of each large file; the bytes served by range
    hub.folder.mkdir()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server, pytest.MonkeyPatch.context() as patch:
        template = url + URL_TEMPLATE
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("HF_TOKEN", "hf_test")
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield hub
        finally:
            server.shutdown()
