import json
import math
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.auditing.report import audit_model
from gguf_graft.bundle.audit import audit
from gguf_graft.format.scales import Floats
from gguf_graft.format.types import BY_NAME
from gguf_graft.results.files import load_result
from gguf_graft.storage import open_model
from tests import builders, smollm2
from tests.builders import DONOR, TRUNK, TRUNKS, codes, opt_in, sha256
from tests.companions import dflash2, projector
from tests.engine.drafters import eagle3
from tools.sapling.shapes import SAPLING
from tools.tiny_models import FAMILIES

WIDTHS = {"I64": 8, "I32": 4, "U32": 4, "F32": 4, "I16": 2, "F16": 2, "BF16": 2}
NAN = struct.pack("<e", math.nan)
IN, OUT = 256, 128


def pack(path: Path, tensors: dict, **documents) -> Path:
    """Tensors are (dtype, shape), or with their first bytes as well. The rest is a hole."""
    table, end, leads = {}, 0, {}
    for name, (dtype, shape, *lead) in tensors.items():
        start, end = end, end + math.prod(shape) * WIDTHS.get(dtype, 1)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        leads[start] = b"".join(lead)
    header = json.dumps({"__metadata__": {"format": "pt"}, **table}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for start, data in leads.items():
            file.seek(8 + len(header) + start)
            file.write(data)
        file.truncate(8 + len(header) + end)
    for name, document in documents.items():
        (path.parent / f"{name}.json").write_text(json.dumps(document))
    return path


def within(module: str, leaves: dict) -> dict:
    return {f"{module}{'.' * (leaf[0] != '_')}{leaf}": row for leaf, row in leaves.items()}


def exl3(inputs: int, outputs: int, bits: int) -> dict:
    trellis = ("I16", [inputs // 16, outputs // 16, 16 * bits])
    return {"trellis": trellis, "suh": ("F16", [inputs]), "svh": ("F16", [outputs])}


def parts(report) -> dict[str, int]:
    return {count.name: count.parameters for count in report.parts}


def test_a_gguf_is_counted_by_part(command, tmp_path):
    merged = graft.merge(TRUNK, DONOR, tmp_path / "m.gguf", embed_tokens=True).output
    sizes = {name: math.prod(dims) for name, dims in SAPLING.tensors(head=True).items()}
    outcome = command("audit", merged, "--json", "--result", tmp_path / "r.json")
    total, found = outcome.json["total"], {part["name"]: part for part in outcome.json["parts"]}
    assert (outcome.code, total["parameters"]) == (0, sum(sizes.values()))
    assert total["stored_elements"] == total["parameters"] + sizes["token_embd.weight"]
    assert found["head"]["parameters"] == sum(n for k, n in sizes.items() if "blk.4." in k)
    assert found["embeddings"]["bits_per_weight"] == 28 * 8 / 128
    result = load_result(tmp_path / "r.json")
    assert result.subject.models[0].sha256 == sha256(merged)
    assert result.figures[0].value == total["parameters"]


def test_no_file_that_the_server_loads_is_faulted(tmp_path):
    specs = [*(family() for family in FAMILIES.values()), eagle3(), dflash2(), projector(256)]
    paths = [spec.write(tmp_path / f"{number}.gguf") for number, spec in enumerate(specs)]
    paths.append(graft.extract(DONOR, tmp_path / "mtp.gguf", sidecar=True).output)
    assert [report.findings for report in map(audit_model, paths) if not report.passed] == []


def test_a_projector_counts_as_vision(tmp_path):
    tensors = {name: builders.floats(name, (8, 4)) for name in ("v.blk.0.ffn_up.weight", "mm.0.w")}
    path = builders.File({"general.architecture": ("s", "clip")}, tensors).write(tmp_path / "p")
    assert parts(audit(path)) == {"vision": 64}


GPTQ = {
    "qweight": ("I32", [IN * 3 // 32, OUT]),
    "qzeros": ("I32", [2, OUT * 3 // 32]),
    "scales": ("F16", [2, OUT]),
}
SCHEMES = [
    ("EXL3", exl3(IN, OUT, 3) | {"mcg": ("I32", [])}),
    ("GPTQ", GPTQ),
    ("GPTQ", GPTQ | {"g_idx": ("I32", [IN])}),
    ("AWQ", GPTQ | {"qweight": ("I32", [IN, OUT // 8])}),
    (
        "MLX",
        {"weight": ("U32", [OUT, IN * 3 // 32])}
        | dict.fromkeys(["scales", "biases"], ("F16", [OUT, IN // 64]))
        | {"signs": ("F32", [IN])},
    ),
    (
        "compressed-tensors",
        {
            "weight_packed": ("I32", [OUT, IN // 8]),
            "weight_scale": ("BF16", [OUT, 2]),
            "weight_shape": ("I64", [2], struct.pack("<2q", OUT, IN)),
        },
    ),
    ("NVFP4", {"weight": ("U8", [OUT, IN // 2]), "weight_scale": ("F8_E4M3", [OUT, IN // 16])}),
    ("MXFP4", {"_blocks": ("U8", [2, OUT // 2, IN // 32, 16]), "_scales": ("U8", [OUT, IN // 32])}),
    ("FP4", {"weight": ("I8", [OUT, IN // 2]), "scale": ("F8_E8M0", [OUT, IN // 32])}),
    ("FP8", {"weight": ("F8_E4M3", [OUT, IN]), "scale": ("F8_E8M0", [1, 2])}),
    ("FP8", {"weight": ("F8_E4M3", [OUT, IN]), "weight_scale_inv": ("F32", [1, 2])}),
]


@pytest.mark.parametrize(("scheme", "leaves"), SCHEMES)
def test_each_packing_gives_its_logical_size(tmp_path, scheme, leaves):
    tensors = within("model.up", leaves | {"bias": ("F16", [OUT])})
    config = {"quantization": {"bits": 4, "model.up": {"bits": 3}}}
    pack(tmp_path / "model.safetensors", tensors, config=config)
    report = audit(tmp_path)
    assert (report.findings, report.total.parameters) == ([], IN * OUT + OUT)
    assert report.total.stored_elements == sum(math.prod(row[1]) for row in tensors.values())
    assert report.schemes[0].name == scheme


def test_qwen3_32b_in_exl3_from_its_headers_on_a_hub(site):
    """The published counts: a pack of 2.5 bits, with 6 in its output matrix."""
    width, ffn, vocabulary = 5120, 25600, 151936
    matrices = {"q": (width, 8192), "k": (width, 1024), "v": (width, 1024), "o": (8192, width)}
    matrices |= {"gate": (width, ffn), "up": (width, ffn), "down": (ffn, width)}
    norms = {"input_layernorm": width, "post_attention_layernorm": width, "q": 128, "k": 128}
    shards = [{"model.embed_tokens.weight": ("BF16", [vocabulary, width])}]
    shards += [
        {"model.norm.weight": ("F16", [width])} | within("lm_head", exl3(width, vocabulary, 6))
    ]
    for layer in range(64):
        shard, start = shards[layer // 32], f"model.layers.{layer}"
        shard |= {f"{start}.{name}_norm.weight": ("F16", [n]) for name, n in norms.items()}
        for name, shape in matrices.items():
            shard |= within(f"{start}.{name}_proj", exl3(*shape, 2 + layer % 2))
    places = {name: f"{n}.safetensors" for n, shard in enumerate(shards) for name in shard}
    index = {"weight_map": places, "metadata": {"total_parameters": 5_954_730_368}}
    for number, shard in enumerate(shards):
        pack(site.folder / f"{number}.safetensors", shard, **{"model.safetensors.index": index})

    report = audit("hf://owner/repo")
    assert report.total.parameters == 32_762_123_264
    assert report.total.stored_elements == 5_954_730_368
    assert round(report.parts[0].bits_per_weight, 2) == 2.50
    assert (codes(report), report.scanned) == (["false-claim"], False)
    assert site.sent < 2_000_000


def test_a_packing_that_is_not_counted_is_no_fault(tmp_path):
    leaves = {"weight": ("U8", [8, 1]), "absmax": ("U8", [1])}
    report = audit(pack(tmp_path / "model.safetensors", within("up", leaves)))
    assert (report.passed, codes(report)) == (True, ["uncounted"])
    assert "bitsandbytes" in report.findings[0].message


def test_a_pack_whose_download_stopped(tmp_path):
    weights = np.random.default_rng(0).standard_normal(512 * 512).astype("f2").tobytes()
    bias = {"up.bias": ("F16", [1 << 16])}
    for size, faults in ((len(weights), []), (300_501, ["dead-stretch"])):
        tensors = {"up.weight": ("F16", [512, 512], weights[:size])} | bias
        assert codes(audit(pack(tmp_path / "model.safetensors", tensors))) == faults


def test_parts_ties_and_buffers_of_a_pack(tmp_path):
    names = ["model.embed_tokens", "lm_head", "model.layers.0.up", "model.layers.1.up", "visual.up"]
    tensors = {f"{name}.weight": ("F16", [n + 1, 4]) for n, name in enumerate(names)}
    tensors["h.0.attn.bias"] = ("F32", [1, 1, 8, 8], struct.pack("<f", -math.inf))
    config = {"tie_word_embeddings": True, "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    report = audit(pack(tmp_path / "model.safetensors", tensors, config=config))
    wanted = {"embeddings": 4, "output": 0, "trunk": 12, "head": 16, "vision": 20, "buffers": 0}
    assert (parts(report), report.findings, report.total.bits_per_weight) == (wanted, [], 16)


@pytest.mark.parametrize(
    ("leaves", "documents", "code"),
    [
        (GPTQ | {"scales": ("F16", [2, OUT], NAN)}, {}, "not-finite"),
        ({"qweight": GPTQ["qweight"]}, {}, "unsound-module"),
        (exl3(IN, OUT, 3) | {"svh": ("F16", [IN])}, {}, "unsound-module"),
        (GPTQ, {"config": {"num_hidden_layers": 2}}, "missing-blocks"),
        (GPTQ, {"model.safetensors.index": {"weight_map": {"a": "gone.safetensors"}}}, "damaged"),
        (GPTQ, {"model.safetensors.index": {"weight_map": {"a": "../up.safetensors"}}}, "damaged"),
        (
            GPTQ,
            {"model.safetensors.index": {"weight_map": {"a": "model.safetensors"}}},
            "index-mismatch",
        ),
    ],
)
def test_a_faulty_pack_fails(tmp_path, leaves, documents, code):
    pack(tmp_path / "model.safetensors", within("model.layers.0.up", leaves), **documents)
    report = audit(tmp_path)
    assert (report.passed, codes(report)[0]) == (False, code)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "cut short by 1"),
        (lambda data: data + b"\0", "after its last tensor"),
        (lambda data: data.replace(b"[8, 16]", b"[4, 12]"), "overlaps"),
        (lambda data: data.replace(b'"b"', b'"a"'), "appears twice"),
        (lambda data: data.replace(b"[4]", b"[5]"), "is not F16 [5]"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_safetensors_file_is_named(command, tmp_path, change, cause):
    path = pack(tmp_path / "m.safetensors", dict.fromkeys("ab", ("F16", [4])))
    path.write_bytes(change(path.read_bytes()))
    outcome = command("audit", path)
    assert (outcome.code, cause in outcome.out) == (1, True)


@pytest.mark.parametrize("kind", [k for k in gguf.quants._type_traits if k.name != "NVFP4"])
def test_scales_are_where_the_gguf_package_reads_them(kind):
    """On random blocks, a scale is found not finite just where the weights come out so."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 256, (400, size), np.uint8)
    floats = Floats.of(BY_NAME[kind.name], "<")
    found = [floats.not_finite(block.tobytes()) > 0 for block in blocks]
    with np.errstate(all="ignore"):
        broken = list(~np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1))
    assert found == (list(blocks[:, 0] == 255) if kind.name == "MXFP4" else broken)


@pytest.mark.parametrize(("kind", "offset"), [("PTQ1_0", 26), ("PQ2_0", 0), ("Q2_0", 18)])
def test_one_bad_ternary_scale_fails_a_scan(tmp_path, kind, offset):
    path = shutil.copyfile(TRUNKS[kind], tmp_path / "m.gguf")
    with path.open("r+b") as file:
        file.seek(open_model(path).tensors["blk.1.ffn_up.weight"].start + offset)
        file.write(NAN)
    [finding] = audit(path).findings
    assert finding.message == "blk.1.ffn_up.weight: 1 of its scales are NaN or infinite"
    assert audit(path, scan=False).passed


def test_structural_faults_of_a_gguf(command, tmp_path, damaged_donor):
    lacking = builders.model(keys={".block_count": ("I", 3), "tokenizer.ggml.tokens": ("s", ["a"])})
    found = codes(audit(lacking.write(tmp_path / "m.gguf")))
    assert found[:2] == ["missing-blocks", "vocabulary-size"]
    dead = audit(damaged_donor("blk.4.nextn.eh_proj.weight", lambda data: bytes(len(data))))
    assert (dead.passed, codes(dead)) == (False, ["dead-head"])
    (tmp_path / "cut.gguf").write_bytes(TRUNK.read_bytes()[:-100])
    assert codes(audit(tmp_path / "cut.gguf")) == ["damaged"]
    assert command("audit", tmp_path / "absent.gguf").refused("cannot read")
    assert command("audit", tmp_path).refused("3 GGUF models")


def test_against_a_source(command, tmp_path):
    assert codes(audit(TRUNK, against=TRUNKS["Q2_0"])) == []
    headless = audit(TRUNK, against=DONOR)
    assert (headless.passed, codes(headless)) == (True, ["part-absent"])
    short, whole = (builders.model(blocks=n).write(tmp_path / f"{n}.gguf") for n in (1, 2))
    outcome = command("audit", short, "--against", whole)
    assert outcome.code == 1
    assert "trunk: 101 parameters here and 202 in the source" in outcome.out


def test_checksums_here_and_on_a_hub(site):
    (site.folder / "donor.gguf").unlink()
    (site.folder / "notes.txt").write_text("notes")
    lines = [f"{sha256(TRUNK).upper()} *trunk.gguf", "", f"SHA256 (notes.txt) = {'0' * 64}"]
    (site.folder / "SHA256SUMS").write_text("\r\n".join(lines), "utf-8-sig")
    assert audit(site.folder / "trunk.gguf").verified == {"trunk.gguf": sha256(TRUNK)}
    assert codes(audit(site.folder)) == ["checksum-mismatch"]
    remote = "hf://owner/repo/trunk.gguf"
    assert (codes(audit(remote)), audit(remote).verified) == (["checksums-not-checked"], {})
    assert list(audit(remote, scan=True).verified) == ["trunk.gguf"]
    (site.folder / "notes.txt").unlink()
    assert codes(audit(site.folder)) == ["missing-file"]


@opt_in("GRAFT_TEST_DOWNLOADS", "reads headers from the Hub")
@pytest.mark.parametrize(
    ("repository", "parameters", "stored"),
    [
        ("openai-community/gpt2", 124_439_808, 137_022_720),
        (smollm2.REPOSITORY, smollm2.PARAMETERS, smollm2.PARAMETERS),
    ],
)
def test_published_counts_from_the_hub(repository, parameters, stored):
    total = audit(f"hf://{repository}").total
    assert (total.parameters, total.stored_elements) == (parameters, stored)
