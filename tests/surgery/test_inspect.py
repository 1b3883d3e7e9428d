import sys

import gguf
import pytest

import gguf_graft as graft
from tests import builders
from tests.builders import DONOR, TRUNK


def test_a_graft(out, command):
    graft.merge(TRUNK, DONOR, out, embed_tokens=True)
    report = graft.inspect(out, tensors=True)
    assert (report.kind, report.architecture, report.trunk_blocks) == ("model", "qwen35", 4)
    assert (report.head.blocks, report.head.tensor_count, report.head.embed_tokens) == (
        (4,),
        16,
        True,
    )
    assert (report.rotation.block_size, report.rotation.matrices) == (256, 26)
    assert (report.types[0].type, report.types[0].size) == ("PTQ1_0", 7_143_424 // 128 * 28)
    last = report.tensors[-1]
    assert last.offset + last.size == report.size == out.stat().st_size
    text = command("inspect", out, "--tensors").out
    for fact in (
        "qwen35",
        "Hadamard, block 256",
        "block 4: 16 tensors",
        builders.sha256(TRUNK),
        last.name,
    ):
        assert fact in text


def test_a_file_with_nothing_in_it(save, command):
    assert (
        "architecture  none" in command("inspect", save(builders.File()), "--keys", "--tensors").out
    )


def steps(action) -> int:
    """The lines of Python that `action` runs: a measure of time that does not depend on load."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("growing", ["tensors", "tokens"])
def test_ten_times_the_size_is_at_most_ten_times_the_work(tmp_path, save, out, growing):
    def work(count: int) -> int:
        tokens = 10 * count if growing == "tokens" else 8
        trunk, donor = (builders.model(head=head, tokens=tokens, width=1) for head in (0, 1))
        for index in range(count if growing == "tensors" else 0):
            trunk.tensors[f"blk.1.t{index}"] = donor.tensors[f"blk.2.t{index}"] = (
                (1,),
                0,
                bytes(4),
            )
        paths = save(trunk), save(donor)

        def everything():
            head = graft.extract(paths[1], tmp_path / "head.gguf", force=True).output
            graft.merge(paths[0], head, out, force=True)
            graft.inspect(out, tensors=True)
            graft.strip(out, verify=True)
            graft.diff(paths[0], out)

        everything()  # imports are not the work
        return steps(everything)

    small, large = work(100), work(1000)
    assert 2 * small < large <= 10 * small


def test_the_context_and_the_quant(tmp_path, command):
    assert (graft.inspect(TRUNK).quant, graft.inspect(TRUNK).context_length) == ("PTQ1_0", 32768)
    assert "Q4_K_M\ncontext       32,768 tokens" in command("inspect", DONOR).out
    for kind in gguf.LlamaFileType:
        path = builders.File({"general.file_type": ("I", kind.value)}).write(tmp_path / kind.name)
        assert graft.inspect(path).quant == (kind.name.partition("_")[2] or None)


def test_one_key_is_printed_whole(tmp_path, command):
    template, tokens = "{{ a }}\n\t" * 50, [f"t{number}" for number in range(40)]
    keys = {"chat_template": ("s", template), "tokens": ("s", tokens), "odd": ("s", "\x1b[2J")}
    path = builders.File(keys).write(tmp_path / "m.gguf")
    assert command("inspect", path, "--key", "chat_template").out == template
    assert command("inspect", path, "--key", "tokens").out.split() == tokens
    assert command("inspect", path, "--key", "odd").out == "\\x1b[2J"
    assert command("inspect", path, "--key", "odd", "--json").json["value"] == "\x1b[2J"
    assert "Did you mean chat_template?" in command("inspect", path, "--key", "template").err
