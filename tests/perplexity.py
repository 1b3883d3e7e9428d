"""Upstream's llama-perplexity, as a second opinion on `graft fidelity`."""

import re
import subprocess
from pathlib import Path

import pytest

_PAIR = r"\s*[:=]\s*([-\d.]+)(?:\s*(?:±|\+/-)\s*([\d.]+))?"


def _printed(build, last: str, *arguments) -> str:
    """It exits without flushing its log, so on a busy machine the `last` line can go missing."""
    command = [build.bin_dir / "llama-perplexity", *arguments]
    for _ in range(20):
        done = subprocess.run(command, env=build.environment(), capture_output=True, check=True)
        if last in (text := (done.stdout + done.stderr).decode(errors="replace")):
            return text
    raise AssertionError(f"llama-perplexity never printed {last!r}:\n{text[-2000:]}")


def assert_agreement(report: dict, build, reference, candidate, text: Path, folder: Path) -> str:
    """Compare with a JSON `report`. Upstream keeps the reference in 16 bits, hence 1%."""
    size, logits = str(report["window"]), folder / "upstream.kld"
    options = ["-c", size, "-b", size, "--chunks", str(len(report["by_window"]["kl"]))]
    options += ["-t", "1", "-fa", "on", "-f", text, "--no-escape", "--kl-divergence-base", logits]
    printed = _printed(build, "Final estimate", "-m", reference, *options)
    printed += _printed(build, "Same top p:", "-m", candidate, *options, "--kl-divergence")
    logits.unlink()

    def theirs(name: str) -> tuple[float, float]:
        value, error = re.search(re.sub(" ", " +", name) + _PAIR, printed).groups()
        return float(value), float(error or "nan")

    agreement = report["agreement"]
    pairs = {
        "Mean KLD": report["kl"],
        r"Mean PPL\(Q\)": report["candidate_perplexity"],
        "Final estimate: PPL": report["reference_perplexity"],
        "Same top p": {key: 100 * agreement[key] for key in ("value", "error")},
    }
    lines = []
    for name, ours in pairs.items():
        lines.append(f"{name}: {ours['value']:.6f} ± {ours['error']:.6f}, upstream {theirs(name)}")
        assert (ours["value"], ours["error"]) == pytest.approx(theirs(name), rel=0.01), lines[-1]
    for name, ours in (("Median KLD", "median"), ("99.0% KLD", "99%")):
        value = report["kl_quantiles"][ours]["value"]
        lines.append(f"{name}: {value:.6f}, upstream {theirs(name)[0]}")
        assert value == pytest.approx(theirs(name)[0], rel=0.01), lines[-1]
    return "\n".join(lines)
