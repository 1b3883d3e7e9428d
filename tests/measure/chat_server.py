"""An OpenAI-compatible server with a scripted model, and one fault at a time.

A word is a token. Without a fault it passes every check.
"""

import json
import mmap
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gguf_graft.measure.checks import recall

WORDS = [f"word{number}" for number in range(50)]


class Model:
    def __init__(self, fault: str) -> None:
        self.fault = fault
        self.requests = self.unwanted = 0
        self.streams: list[str] = []
        self.hoard: list[mmap.mmap] = []

    def reply(self, request) -> dict:
        fault, talk = self.fault, request["messages"]
        self.requests += 1
        if fault == "forgets turns":
            talk = talk[-1:]
        if fault == "leaks":
            self.hoard.append(mmap.mmap(-1, 4 << 20))  # the heap might have pages to spare
            self.hoard[-1].write(b"x" * (4 << 20))
        text, last = " ".join(str(message["content"]) for message in talk), talk[-1]["content"]
        if fault == "truncates prompts":
            text = text[-2000:]
        if request.get("stream") and fault == "mixes clients up":
            self.streams.append(text)
            text = self.streams[0]
        message = self.message(request, text, last)
        words, reason = re.findall(r"\S+\s*", message["content"]), "stop"
        if len(words) > (limit := request["max_tokens"] + (fault == "overruns")):
            words, reason = words[:limit], "length"
        message["content"] = "".join(words)
        for stop in request.get("stop", []):
            before, found, _ = message["content"].partition(stop)
            leaks = fault == "streams the stop" and request.get("stream")
            message["content"], reason = before + found * bool(leaks), "stop"
        if fault == "only thinks":
            message, reason = {"content": "", "reasoning_content": "Hmm."}, "length"
        cached = {"cached_tokens": 9 * request.get("cache_prompt", False)}
        usage = {"prompt_tokens": len(text.split()), "completion_tokens": len(words)}
        milliseconds = 10 + self.requests * (fault == "slows")
        rounds = fault == "rounds otherwise" and request.get("cache_prompt")
        rows = [{"token": word, "logprob": -0.5 + 1e-7 * bool(rounds)} for word in words]
        scores = {"content": rows} if request.get("logprobs") else None
        return {
            "choices": [{"message": message, "finish_reason": reason, "logprobs": scores}],
            "usage": usage | {"prompt_tokens_details": cached},
            "timings": {"predicted_ms": milliseconds},
        }

    def message(self, request, text, last) -> dict:
        fault = self.fault
        if request.get("chat_template_kwargs", {}).get("enable_thinking"):
            if fault == "thinks aloud":
                return {"content": "<think>Add them.</think>42"}
            return {"content": "42", "reasoning_content": "Add them."}
        if "response_format" in request:
            size = True if fault == "ignores schemas" else 1
            return {"content": json.dumps({"colour": "red", "size": size, "ripe": True})}
        if request.get("tool_choice") == "required":
            arguments = '{"city": "Oslo"' + "}" * (fault != "breaks calls")
            call = {"id": "1", "function": {"name": "get_weather", "arguments": arguments}}
            return {"content": "", "tool_calls": [call]}
        if isinstance(last, list):
            self.streams.append(last[0]["image_url"]["url"])
            is_first = fault == "is blind" or len(set(self.streams)) == 1
            return {"content": "Red." if is_first else "Blue."}
        if recall.PASSAGE in last:
            return {"content": "Sure: " + recall.PASSAGE.replace("308", "38", fault == "miscopies")}
        if facts := [fact for fact in (recall.NAME, recall.KEY) if fact in text]:
            return {"content": f"It is {facts[0]}."}
        seed = self.requests if fault == "ignores seeds" else request.get("seed")
        is_stale = fault == "resumes wrongly" and request.get("cache_prompt")
        draw = random.Random(f"{text} {request['temperature'] and seed} {bool(is_stale)}")
        return {"content": " ".join(draw.choices(WORDS, k=40))}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        model = self.server.model
        if self.path == "/v1/models":
            names = ["other"] * (model.fault == "has two models") + ["scripted"]
            self.send(200, {"data": [{"id": name} for name in names]})
        elif self.path == "/slots" and model.fault == "writes on":
            model.unwanted += 100
            self.send(200, [{"is_processing": True, "next_token": [{"n_decoded": model.unwanted}]}])
        else:
            self.send(404, {})

    def do_POST(self):
        model = self.server.model
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        offered = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
        if model.fault == "is strict" and not set(request) <= offered:
            return self.send(400, {"error": "unknown field"})
        if model.fault == "has two models" and request.get("model") != "scripted":
            return self.send(400, {"error": "which model?"})
        reply = model.reply(request)
        if model.fault == "stumbles" and model.requests == 9:
            return self.send(500, {"error": "stumbled"})
        if not request.get("stream"):
            return self.send(200, reply)
        [choice] = reply.pop("choices")
        content = choice["message"].pop("content")
        pieces = re.findall(r".{1,5}", content)[model.fault == "drops a chunk" :]
        deltas = [choice["message"], *({"content": piece} for piece in pieces)]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        events += [{"choices": [{"finish_reason": choice["finish_reason"]}], **reply}]
        lines = [*map(json.dumps, events), "[DONE]"]
        return self.send(200, "".join(f"data: {line}\n\n" for line in lines), "text/event-stream")


@contextmanager
def chat_server(fault: str = ""):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.model = Model(fault)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
