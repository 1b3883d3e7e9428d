import struct
import tracemalloc

import pytest

from gguf_graft.errors import InputError
from gguf_graft.format import header
from gguf_graft.format.header import alignment_of, parse, read_header
from tests import builders
from tests.builders import File


def string(raw: bytes) -> bytes:
    return struct.pack("<Q", len(raw)) + raw


def start(tensors=0, keys=0, version=3) -> bytes:
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def key(layout: str, *numbers: int) -> bytes:
    return start(keys=1) + string(b"k") + struct.pack(f"<{layout}", *numbers)


def tensor(layout: str, *numbers: int) -> bytes:
    return start(tensors=1) + string(b"t") + struct.pack(f"<{layout}", *numbers)


REFUSED = {
    "number of keys is 16,385": start(keys=header.MAX_KEYS + 1),
    "number of tensors is 32,769": start(tensors=header.MAX_TENSORS + 1),
    "number of strings is 2,097,153": key("IIQ", 9, 8, header.MAX_STRINGS + 1),
    "size in bytes is 1,073,741,869": key("IQ", 8, 2**30),
    "size in bytes is 4,294,967,345": key("IIQ", 9, 4, 2**30),
    "size in bytes is 18,446,744,073,709,551,680": key("IIQQ", 9, 8, 2, 2**64 - 1),
    "length of a key is 1,025": start(keys=1) + struct.pack("<Q", 1025),
    "length of a tensor name is 1,025": start(tensors=1) + struct.pack("<Q", 1025),
    "array of arrays": key("IIQ", 9, 9, 1),
    "dimensions of t is 5": tensor("I", 5),
    "number of weights in t": tensor("IQQIQ", 2, 2**32, 2**32, 0, 0),
    "not a multiple of Q8_0's 32": tensor("IQIQ", 1, 33, 8, 0),
    "unknown value type 13": key("I", 13),
    "a key is empty": start(keys=1),
    "key k appears twice": start(keys=2) + 2 * (string(b"k") + bytes(5)),
    "tensor t appears twice": start(tensors=2) + 2 * (string(b"t") + bytes(16)),
    "version 1 is not supported": start(version=1),
    "version 4 is not supported": start(version=4),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_limits_are_refused_before_reading_or_allocating(cause):
    reads = []

    def endless(offset, size):  # a terabyte, so that the file's size never comes to the rescue
        reads.append(size)
        return REFUSED[cause][offset : offset + size].ljust(size, b"\0")

    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read_header(endless, 10**12, "big.gguf")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
    assert reads == [header.FIRST_READ]


@pytest.mark.parametrize("value", [("I", 0), ("I", 48), ("Q", 64), ("I", [64]), ("I", 2**23)])
def test_a_bad_alignment_is_refused(value):
    metadata = parse(File({"general.alignment": value}).header()).metadata
    with pytest.raises(InputError, match="power of two"):
        alignment_of(metadata, "m.gguf")


def test_every_truncation_of_a_header_is_refused():
    data = builders.model(head=1).header()
    for size in range(1, len(data)):
        with pytest.raises(InputError, match="cut short inside its header"):
            parse(data[:size])


def test_a_large_vocabulary_takes_few_reads_and_is_not_decoded():
    words = [f"token{i}" for i in range(250_000)]
    data = File({"tokens": ("s", words), "merges": ("s", words)}).header()
    reads = []

    def read(offset, size):
        reads.append(size)
        return data[offset : offset + size]

    found, size = read_header(read, len(data), "m.gguf")
    assert size == sum(reads) == len(data)
    assert len(reads) <= 12
    assert "items" not in vars(found.metadata["tokens"])
    assert found.metadata.strings("merges") == words
