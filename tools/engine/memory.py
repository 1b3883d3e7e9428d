"""GPU memory of Bonsai 2.5 at its full context, as `serve` drafts, through a long prompt.

`tools.bench_fit` has a prompt that fills the context.
"""

from concurrent.futures import ThreadPoolExecutor, wait

from gguf_graft.host import machine
from gguf_graft.serving.memory.buffers import reported_buffers
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from gguf_graft.serving.tunings import untuned
from gguf_graft.workflows.launch import fit
from tools.engine.lab import Lab, made_up_prompt
from tools.record import Report
from tools.server_log import REPLIED, read_log

CONTEXT = 262144
PROMPT = 32768
REPLY = 64
TARGET = "<= 11400"


def measure(lab: Lab, report: Report) -> None:
    arguments = ["-lv", "4", "-ngl", "99"]
    settings = serve_settings(
        lab.full("PTQ1_0"), ctx=CONTEXT, cache_type="q4_0", server_args=arguments
    )
    settings = untuned(settings, lab.fork)
    request = {"prompt": made_up_prompt(PROMPT), "n_predict": REPLY, "ignore_eos": True}

    with start_server(settings, lab.fork) as server, ThreadPoolExecutor() as pool:
        held = [machine.card_memory_of(server.process.pid)]
        reply = pool.submit(server.client.post, "/completion", request)
        while not reply.done():
            wait([reply], timeout=0.5)
            held.append(machine.card_memory_of(server.process.pid))
        timings = reply.result()["timings"]
        buffers = reported_buffers(read_log(server, REPLIED))

    if not buffers:
        raise RuntimeError("the server's log names no GPU buffer")
    report.samples |= {"buffers_mib": buffers, "timings": timings}
    total = round(sum(size for _, size in buffers))
    report.add("GPU buffers, MiB", total, TARGET)
    predicted = fit(settings, lab.fork, vram=1 << 40).buffers / machine.MIB
    report.add("`fit` is off by, %", 100 * abs(predicted / total - 1), "<= 2")
    report.add("prompt tokens read", timings["prompt_n"], f"== {PROMPT}")
    report.add("tokens drafted after it", timings.get("draft_n", 0), ">= 1")
    if mib := [size >> 20 for size in held if size]:  # in a container, the driver may not say
        report.add("the server's card memory after loading, with its CUDA context, MiB", mib[0])
        report.add("GPU buffers and all that it gains, MiB", total + max(mib) - mib[0])
