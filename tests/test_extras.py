import shlex
import subprocess
import sys

import pytest

from gguf_graft.errors import InputError
from gguf_graft.extras import require_extra


def test_the_line_names_the_extras_requirements_and_works_as_printed():
    require_extra("train", "training", "torch", "google.protobuf")
    with pytest.raises(InputError, match=r"^training needs absent\.inner, which is not") as caught:
        require_extra("train", "training", "torch", "absent.inner")
    line = caught.value.hint.partition(": ")[2]
    words = shlex.split(line)
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert any(word.startswith("torch>=") for word in words)
    assert not any(word.startswith(("gguf", "nltk")) for word in words)
    subprocess.run(f"{line} --dry-run --no-index", shell=True, check=True, capture_output=True)
