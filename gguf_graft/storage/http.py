"""A file on a web server, read by range requests that are checked, retried and resumed."""

from __future__ import annotations

import hashlib
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from urllib.parse import quote, unquote, urlsplit

import requests
import urllib3
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from urllib3.util import Retry

from gguf_graft import __version__
from gguf_graft.errors import InputError
from gguf_graft.format.header import FIRST_READ, MAX_HEADER_BYTES
from gguf_graft.storage.source import NotFound, Source, SourceChanged, TransferError, Unavailable

TIMEOUT = 30.0  # seconds of silence before a connection is given up
ATTEMPTS = 8  # failures in a row, without a byte gained, before the file is
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 300.0

_READ_SIZE = 256 << 10
_TOLD_PAUSE = 10.0  # a wait as long as this is announced
_TRANSIENT = frozenset({408, 425, 429, *range(500, 600)})
_LAPSED = frozenset({400, 401, 403, 410})  # how storage services refuse a signature that is old
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19})")
_DOWNLOAD_IT = "Download the file, and give its path."


class Hiccup(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, pause: float = 0) -> None:
        super().__init__(reason)
        self.pause = pause

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str]) -> Hiccup | None:
        """What an answer is, if it is one, with the wait that the server asks for."""
        if status not in _TRANSIENT:
            return None
        limit = parse_ratelimit_headers(headers) if status == 429 else None
        pause: float = limit.reset_in_seconds if limit else 0
        with suppress(urllib3.exceptions.InvalidHeader):
            pause = max(pause, Retry().parse_retry_after(headers.get("Retry-After", "0")))
        return cls(f"the server answered {status}", pause)

    def wait(self, label: str, failures: int) -> None:
        """Pause before the next attempt, or give up."""
        if failures >= ATTEMPTS or self.pause > LONGEST_PAUSE:
            first = f"Wait {self.pause:.0f} s, as it asks" if self.pause else "Check the connection"
            hint = f"{first}, and run the same command again to resume."
            raise TransferError(f"{label}: {self} (attempt {failures})", hint) from None
        pause = max(self.pause, FIRST_PAUSE * 2 ** (failures - 1))
        if pause >= _TOLD_PAUSE:
            warnings.warn(f"{label}: {self}; trying again in {pause:.0f} s", stacklevel=1)
        time.sleep(pause)


@cache
def _session() -> requests.Session:
    session = requests.Session()
    session.headers.update({"User-Agent": f"graft/{__version__}", "Accept-Encoding": "identity"})
    return session


def display(url: str) -> str:
    """`url` without its password and query, either of which may be a secret."""
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url, flags=re.DOTALL)


class HttpSource(Source):
    """`headers` go to the host of `url` only: requests drops a token when a redirect leaves it."""

    remote = True
    access_hint = "Check the address, and that the file is public."

    def __init__(self, url: str, headers: Mapping[str, str] | None = None, label: str = "") -> None:
        self.url, self.headers, self.label = url, dict(headers or {}), label or display(url)
        self.name = unquote(display(url).rpartition("/")[2])
        self.size = -1
        self.first_headers: Mapping[str, str] = {}  # of the first answer, before any redirect
        self._validator: str | None = None
        # The header is read more than once, to parse it and to hash it, but fetched once.
        self._prefix = b"".join(self._fetch(0, FIRST_READ))
        if self._validator:
            whole = f"{display(url)} {self.size} {self._validator}".encode(errors="replace")
            self.identity = hashlib.sha256(whole + self._prefix).hexdigest()

    def sibling(self, name: str) -> Source:
        parts = urlsplit(self.url)
        path = f"{parts.path.rpartition('/')[0]}/{quote(name)}"
        return HttpSource(parts._replace(path=path).geturl(), self.headers)

    def read(self, start: int, size: int) -> bytes:
        data = super().read(start, size)
        if start == len(self._prefix) and start + size <= MAX_HEADER_BYTES:
            self._prefix += data
        return data

    def stream(self, start: int, size: int) -> Iterator[bytes]:
        held = self._prefix[start : start + size]
        if held:
            yield held
        yield from self._fetch(start + len(held), start + size)

    def _fetch(self, start: int, end: int) -> Iterator[bytes]:
        failures = 0
        while start < end:
            try:
                with self._request(start, end) as response:
                    end = min(end, self.size)
                    for chunk in self._body(response, end - start):
                        start, failures = start + len(chunk), 0
                        yield chunk
            except Hiccup as hiccup:
                failures += 1
                hiccup.wait(self.label, failures)

    @staticmethod
    def _body(response: requests.Response, size: int) -> Iterator[bytes]:
        while size:
            try:
                # read1 hands over what has arrived, so that a broken connection loses nothing.
                chunk = response.raw.read1(min(size, _READ_SIZE))
            except urllib3.exceptions.ReadTimeoutError:
                raise Hiccup("the server stopped sending") from None
            except (urllib3.exceptions.HTTPError, OSError):
                chunk = b""
            if not chunk:
                raise Hiccup("the connection was dropped")
            size -= len(chunk)
            yield chunk

    def _request(self, start: int, end: int) -> requests.Response:
        headers = {**self.headers, "Range": f"bytes={start}-{end - 1}"}
        # Without an `auth` of its own, requests would let ~/.netrc replace the token.
        auth = (lambda request: request) if "authorization" in map(str.lower, headers) else None
        try:
            response = _session().get(
                self.url, headers=headers, auth=auth, stream=True, timeout=TIMEOUT
            )
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE" not in str(error):
                raise Hiccup("the secure connection failed") from None
            message = f"{self.label}: the server's certificate is not trusted"
            raise Unavailable(message, "Behind a proxy, set REQUESTS_CA_BUNDLE.") from None
        except requests.Timeout:
            raise Hiccup("the server did not answer") from None
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            raise Hiccup("cannot connect") from None
        except (requests.RequestException, ValueError) as error:
            message = f"cannot fetch {self.label}: {type(error).__name__}"
            raise InputError(message, "Check the address.") from None
        try:
            self._check_status(response)
            self._check_range(response, start, end)
        except BaseException:
            response.close()
            raise
        return response

    def _check_status(self, response: requests.Response) -> None:
        status = response.status_code
        answer = f"the server answered {status} {response.reason}"
        if hiccup := Hiccup.of(status, response.headers):
            raise hiccup
        signed, midway = bool(urlsplit(response.url).query), self.size >= 0
        if status in _LAPSED and response.history and (signed or midway):
            raise Hiccup(answer)  # each attempt starts at `url`, which signs a new link
        if status in _LAPSED and signed and midway:
            hint = "The link may have expired. Run the command again with a new one to resume."
            raise Unavailable(f"{self.label}: {answer}", hint)
        if status == 416:
            raise (
                self._changed()
                if self.size >= 0
                else InputError(f"{self.label} is empty", self.access_hint)
            )
        if status == 200 and "html" in response.headers.get("Content-Type", ""):
            message = f"{self.label} is an HTML page, not a GGUF file"
            raise InputError(message, "Use the file's direct download link.")
        if status == 200 or (
            response.headers.get("Content-Encoding", "identity") != "identity" and status == 206
        ):
            raise Unavailable(f"{self.label}: the server ignores range requests", _DOWNLOAD_IT)
        if status != 206:
            kind = NotFound if status == 404 else Unavailable
            raise kind(f"{self.label}: {answer}", self.access_hint)

    def _check_range(self, response: requests.Response, start: int, end: int) -> None:
        sent = response.headers.get("Content-Range", "")
        match = _CONTENT_RANGE.fullmatch(sent)
        answers = [answer.headers for answer in (*response.history, response)]
        # The Hub's own tag is the file's hash, and holds whichever mirror serves the bytes.
        validator = next(filter(None, (headers.get("X-Linked-Etag") for headers in answers)), None)
        validator = validator or answers[-1].get("ETag") or answers[-1].get("Last-Modified")
        if match and self.size < 0:
            self.size, self._validator, self.first_headers = int(match[3]), validator, answers[0]
        if match and (int(match[3]), validator) != (self.size, self._validator):
            raise self._changed()
        if not match or (int(match[1]), int(match[2]) + 1) != (start, min(end, self.size)):
            raise InputError(
                f"{self.label}: asked for bytes {start}-{end - 1}, the server sent '{sent[:80]}'",
                _DOWNLOAD_IT,
            )

    def _changed(self) -> SourceChanged:
        return SourceChanged(
            f"{self.label} changed on the server while it was being read",
            "Run the command again to start from the new file.",
        )
