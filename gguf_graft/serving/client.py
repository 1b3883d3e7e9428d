"""Talking to a llama-server over HTTP."""

import ipaddress
import json
import os
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import requests

from gguf_graft.errors import InputError, ServerError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def key_in_environment() -> str | None:
    keys = os.environ.get("LLAMA_API_KEY", "").split(",")
    key = next((key for key in keys if key.strip('" ')), None)
    if key and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", key):
        hint = "Use printable ASCII, with no space or line break at either end."
        raise InputError("LLAMA_API_KEY cannot be sent in a header", hint)
    return key


class ServerRefusal(ServerError):
    """The server answered, but with an error."""

    def __init__(self, message: str, hint: str, status: int) -> None:
        super().__init__(message, hint)
        self.status = status


class Client:
    """`url` is the server's root or its OpenAI base. The key defaults to `LLAMA_API_KEY`."""

    def __init__(self, url: str, api_key: str | None = None, *, patience: float = 3600) -> None:
        # To connect, and between bytes: a long prompt on a CPU is silent for a long time.
        self._timeout = (10, patience)
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError(url)
        except ValueError:
            hint = "Write it like http://127.0.0.1:8899."
            raise InputError(f"{url} is not a server's address", hint) from None
        path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self.model: str | None = None
        self.is_local = is_loopback(parts.hostname)
        self._is_one_of_many = False
        self._session = requests.Session()
        self._session.trust_env = not self.is_local  # no proxy stands between us and ourselves
        self._session.headers["Connection"] = "close"  # the server drops idle connections
        if key := api_key or key_in_environment():
            self._session.headers["Authorization"] = f"Bearer {key}"
        elif parts.username:
            self._session.auth = (parts.username, parts.password or "")

    def naming(self, model: str | None = None) -> "Client":
        """From now on, name `model` in every request. A server that has only one says which."""
        names = self.models()
        if model is None and len(names) > 1:
            hint = f"Give --model, as one of: {', '.join(names[:8])}."
            raise InputError(f"{self.url} serves {len(names)} models", hint)
        self.model = model or next(iter(names), "default")
        self._is_one_of_many = len(names) > 1
        return self

    def models(self) -> list[str]:
        listing = self.get("/v1/models")
        entries = (listing.get("data") if isinstance(listing, dict) else None) or []
        return [str(each["id"]) for each in entries if isinstance(each, dict) and "id" in each]

    def properties(self) -> dict[str, Any]:
        """Empty, except from llama-server."""
        with suppress(ServerError):
            if isinstance(found := self.get("/props"), dict):
                return found
        return {}

    def context(self) -> int:
        """The tokens that one request may hold, or 0 if the server does not say."""
        return int(self.properties().get("default_generation_settings", {}).get("n_ctx", 0))

    def tokenize(self, text: str, **how: bool) -> list[int]:
        return list(self.post("/tokenize", {"content": text, **how}, "tokens")["tokens"])

    def render(self, content: str, **more: object) -> str:
        """The prompt that the chat template makes of a user's message."""
        request = {"messages": [{"role": "user", "content": content}], **more}
        return str(self.post("/apply-template", request, "prompt")["prompt"])

    def is_healthy(self) -> bool:
        try:
            return self._session.get(f"{self.url}/health", timeout=5).status_code == 200
        except requests.RequestException:
            return False

    def get(self, path: str) -> Any:
        """The JSON at `path`, or None where the server offers none."""
        which = {"model": self.model} if self._is_one_of_many else {}
        with self._reaching():
            response = self._session.get(self.url + path, params=which, timeout=self._timeout)
            if response.status_code in (404, 405, 501):
                return None
            return self._checked(response, path).json()

    def post(self, path: str, body: Mapping[str, object], *needed: str) -> dict[str, Any]:
        """The answer to `body`, which must have the `needed` fields."""
        with self._reaching():
            answer = self._checked(self._send(path, body), path).json()
            if not isinstance(answer, dict) or not all(name in answer for name in needed):
                raise ValueError(f"{path} gave no {' and '.join(needed)}")
            return answer

    def stream(
        self, path: str, body: Mapping[str, object]
    ) -> Generator[dict[str, Any], None, None]:
        """The server-sent events of a streamed answer, as they arrive. Closing it hangs up."""
        with self._reaching(), self._send(path, body, stream=True) as reply:
            for line in self._checked(reply, path).iter_lines(chunk_size=None):
                data = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and data != b"[DONE]":
                    event = json.loads(data)
                    if not isinstance(event, dict):
                        raise ValueError(f"{path} sent an event that is not an object")
                    if "error" in event:
                        raise self._refusal(path, _message(event), "See the server's log.", 500)
                    yield event

    def _send(
        self, path: str, body: Mapping[str, object], stream: bool = False
    ) -> requests.Response:
        named = {"model": self.model, **body} if self.model else body
        return self._session.post(self.url + path, json=named, timeout=self._timeout, stream=stream)

    def _checked(self, response: requests.Response, path: str) -> requests.Response:
        if response.ok:
            return response
        try:
            cause = _message(response.json())
        except ValueError:
            cause = response.reason
        hints = {
            400: "If the context is too small, give the server a larger one.",
            401: "Put the server's key in LLAMA_API_KEY.",
            404: "Give the address of a llama-server.",
            503: "Wait until the model has loaded.",
        }
        hint = hints.get(response.status_code, "See the server's log.")
        raise self._refusal(path, f"{response.status_code} {cause}", hint, response.status_code)

    def _refusal(self, path: str, cause: str, hint: str, status: int) -> ServerRefusal:
        return ServerRefusal(
            f"{self.url}{path} answered: {' '.join(cause.split())[:300]}", hint, status
        )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            message = f"{self.url} does not answer like llama-server: {error}"
            raise ServerError(message, "Give the address of a llama-server.") from error
        except requests.RequestException as error:
            raise ServerError(
                f"no answer from {self.url} ({type(error).__name__})",
                "Check that the server is running, and its address; `graft serve` starts one.",
            ) from error


def _message(answer: object) -> str:
    error = answer.get("error", answer) if isinstance(answer, dict) else answer
    return str(error.get("message", error) if isinstance(error, dict) else error)
