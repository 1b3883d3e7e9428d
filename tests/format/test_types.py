import gguf

from gguf_graft.format.types import BY_ID, FILE_TYPES


def test_the_table_agrees_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        # Some releases of the package have Q8_1's old size; no file stores that type.
        if kind in BY_ID and kind.name != "Q8_1":
            ours = BY_ID[kind]
            assert (ours.name, ours.block_size, ours.block_bytes) == (kind.name, *sizes)
    assert {kind for kind in gguf.GGMLQuantizationType if kind <= 41} <= set(BY_ID)


def test_file_types_agree_with_the_gguf_package():
    for name in ("F16", "Q4_0", "Q8_0"):
        assert FILE_TYPES[name] == gguf.LlamaFileType[f"MOSTLY_{name}"]
