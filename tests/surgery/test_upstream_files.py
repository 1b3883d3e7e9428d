"""Surgery against the pinned llama.cpp's own source, files and tools."""

import re
import subprocess

import gguf_graft as graft
from gguf_graft.format.architectures import ARCHITECTURES, has_shared_layout
from gguf_graft.serving.server import start_server
from gguf_graft.storage import open_model
from gguf_graft.surgery import shared_layout
from gguf_graft.surgery.layers import PER_LAYER
from tests import builders, smollm2
from tests.builders import DONOR, TRUNK, sha256
from tools.tiny_models import FAMILIES, SHARED


def names(source, prefix) -> dict[str, str]:
    text = (source / "llama-arch.cpp").read_text("utf-8")
    return dict(re.findall(rf'{{ *({prefix}\w+), *"([^"]+)" *}}', text))


def test_the_table_of_architectures_is_the_loaders(fork):
    source = fork.source_dir / "src"
    spelled = {re.sub(r"[-_]", "", name): name for name in names(source, "LLM_ARCH_").values()}
    found, per_layer, short = {}, set(), set()
    for path in [*(source / "models").glob("*.cpp"), source / "llama-model.cpp"]:
        text = path.read_text("utf-8")
        if "graph_mtp" in text:
            single = re.search(r"n_layer_nextn == 1\b", text)
            found[spelled[path.stem.replace("-", "")]] = (not single, "NEXTN_EMBED_TOKENS" in text)
            if "llama_mtp_head_load_output" in text:
                short.add(spelled[path.stem.replace("-", "")])
        if "graph_mtp" in text or path.name == "llama-model.cpp":
            per_layer |= set(re.findall(r"get_key_or_arr\((LLM_KV_\w+),[^;]*n_layer_all", text))
    assert found == {
        name: (rules.several_blocks, rules.own_tables)
        for name, rules in ARCHITECTURES.items()
        if rules.layout == "upstream"
    }
    listed = re.findall(r"case (LLM_ARCH_\w+):", (source / "llama-mtp-head.cpp").read_text("utf-8"))
    shared = {names(source, "LLM_ARCH_")[name] for name in listed}
    assert shared == set(filter(has_shared_layout, ARCHITECTURES)) == set(SHARED)
    assert shared | short == {
        name for name, rules in ARCHITECTURES.items() if rules.draft_vocabulary
    }
    assert set(FAMILIES) == set(ARCHITECTURES)
    keys = names(source, "LLM_KV_")
    missing = {keys[name].removeprefix("%s.") for name in per_layer} ^ set(PER_LAYER)
    assert missing == {"attention.sliding_window_pattern"}  # which is read with get_arr


def round_trips(path, folder):
    """The laws, on a real file: its header, an empty edit, and a graft of a made-up head."""
    model = open_model(path)
    for shard in model.shards:
        assert shard.header.encode() == shard.source.read(0, shard.header_size)
    if len(model.shards) == 1:
        assert sha256(graft.edit(path, folder / "same.gguf", force=True).output) == sha256(path)
    blocks, name = model.head.trunk_blocks, model.architecture
    keys = {"general.architecture": ("s", name), f"{name}.block_count": ("I", blocks + 1)}
    for suffix in PER_LAYER:
        if (field := model.metadata.get(model.key(suffix))) and field.count:
            code = "?" if isinstance(field.value[0], bool) else "i"
            keys[field.key] = (code, field.value + field.value[-1:])
    head = {f"blk.{blocks}.nextn.eh_proj.weight": builders.floats("", (8,))}
    if has_shared_layout(name):  # whose shapes are checked; an unknown type lets them stay small
        shapes = shared_layout.shapes(model, feed_forward=1).items()
        head = {f"blk.{blocks}.{n}": (dims, builders.UNKNOWN, b"x" * 32) for n, dims in shapes}
    donor = builders.File(keys, head).write(folder / "head.gguf")
    merged = graft.merge(path, donor, folder / "merged.gguf", force=True).output
    files = graft.strip(merged, folder / "back.gguf", verify=True, force=True).files
    assert [sha256(file.output) for file in files] == [sha256(s.path) for s in model.sources]


def test_every_gguf_in_the_models_folder_round_trips(fork, tmp_path):
    paths = sorted((fork.source_dir / "models").glob("*.gguf"))
    assert len(paths) >= 19
    for path in paths:
        round_trips(path, tmp_path)


def tool(build, name, *arguments):
    subprocess.run([build.bin_dir / name, *map(str, arguments)], check=True, capture_output=True)


def test_shards_from_llama_gguf_split(fork, tmp_path):
    for name, path in (("donor", DONOR), ("trunk", TRUNK)):
        tool(fork, "llama-gguf-split", "--split-max-tensors", 30, path, tmp_path / name)
    donor, trunk = tmp_path / "donor-00003-of-00003.gguf", tmp_path / "trunk-00002-of-00002.gguf"
    merged = graft.merge(trunk, donor, tmp_path / "merged.gguf").output
    assert graft.strip(merged, against=trunk).verified
    assert sha256(graft.edit(donor, tmp_path / "joined.gguf").output) == sha256(DONOR)
    # A graft that is split afterwards still holds all that a strip needs.
    tool(fork, "llama-gguf-split", "--split-max-tensors", 40, merged, tmp_path / "again")
    assert graft.strip(tmp_path / "again-00001-of-00002.gguf", verify=True).verified


@smollm2.needed
def test_smollm2_converted_quantised_and_split_by_upstream(fork, tmp_path):
    def text(path) -> str:
        settings = graft.serve_settings(path, ctx=512, cache_type="f16")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        request = {"messages": messages, "temperature": 0, "max_tokens": 48}
        with start_server(settings, fork) as server:
            return server.client.post("/v1/chat/completions", request)["choices"][0]["message"][
                "content"
            ]

    f16, q4 = smollm2.convert(fork, tmp_path)
    tool(fork, "llama-gguf-split", "--split-max-tensors", 100, q4, tmp_path / "split")
    shard = tmp_path / "split-00001-of-00003.gguf"
    template = tmp_path / "chat.jinja"
    template.write_text("{# edited #}" + builders.values(f16)["tokenizer.chat_template"])
    for path in (f16, q4, shard):
        round_trips(path, tmp_path)
        edited = graft.edit(
            path,
            tmp_path / "edited.gguf",
            values={"general.name": "Edited", "general.alignment": 128},
            files={"tokenizer.chat_template": template},
            delete=["general.size_label"],
            force=True,
        )
        expected = text(path)
        assert "Paris" in expected
        assert text(edited.output) == expected
        report = graft.diff(path, edited.output)
        assert (len(report.keys), report.tensors) == (4, [])
    assert not graft.diff(q4, shard).different
    assert 0.01 < graft.diff(f16, q4).movement.relative_l2 < 0.1
