"""No one machine has these toolkits and cards, so scripts stand in for their programs."""

import ctypes
import uuid
import zipfile
from types import SimpleNamespace

import pynvml
import pytest

from gguf_graft.engine import fork
from gguf_graft.engine.backends import nvcc as toolkits
from gguf_graft.engine.backends.cpu import Target
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import machine


@pytest.fixture
def nvcc(programs, home, monkeypatch):
    monkeypatch.setattr(toolkits, "INSTALL_ROOTS", ())
    for name in ("CUDACXX", "CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH", "CUDAHOSTCXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_NO_INDEX", "1")

    def make(release: str, architectures: str, rules: str = ""):
        return programs(
            f"cuda-{release}/bin/nvcc",
            f"""case "$*" in
            --version) echo "Cuda compilation tools, release {release}, V{release}.1";;
            --list-gpu-arch) printf 'compute_%s\\n' {architectures};;
            {rules}
            esac""",
        )

    return make


def test_a_newer_nvcc_later_on_the_path_is_used_for_a_newer_card(nvcc, driver):
    driver((12, 0), version="570.1")
    old = nvcc("11.8", "75 86")
    with pytest.raises(BuildError, match=r"11\.8.*architecture 120") as caught:
        fork.choose_target(None)
    assert "CUDA 12.8 or newer" in caught.value.hint

    new = nvcc("12.8", "75 86 120")
    assert f"-DCMAKE_CUDA_COMPILER={new}" in fork.choose_target(None).flags
    assert f"-DCMAKE_CUDA_COMPILER={old}" in fork.choose_target("86").flags


def test_a_card_that_the_toolkit_has_dropped(nvcc):
    nvcc("13.0", "75 86")
    with pytest.raises(BuildError) as caught:
        fork.choose_target("61")
    assert "CUDA 12" in caught.value.hint


def test_each_card_that_answers_is_counted(driver):
    assert (machine.cards(), machine.driver_version(), machine.driver_fault()) == ([], (), None)
    driver((8, 6), (12, 0), None, (8, 6))
    assert machine.card_architectures() == ("86", "120")
    assert [machine.card_memory_of(pid) for pid in (7, 8, 9)] == [20, None, None]
    driver((8, 6), fault=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert machine.card_architectures() == ()


def write_wheel(folder, name, files):
    with zipfile.ZipFile(folder / f"{name}-13.0.2-py3-none-any.whl", "w") as wheel:
        info = f"{name}-13.0.2.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 13.0.2")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
        for file, text in files.items():
            entry = zipfile.ZipInfo(f"nvidia/cu13/{file}")
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, text)


def test_without_a_toolkit_the_cpu_is_taken_with_the_cause_and_what_to_install(nvcc, driver):
    driver((8, 6), version="550.1")
    notes = []
    assert fork.choose_target(None, SimpleNamespace(note=notes.append)) == Target()
    assert "nvcc was not found. Install the CUDA toolkit 12.9" in notes[0]
    assert "or driver 580 or newer" in notes[0]
    with pytest.raises(BuildError, match="nvcc was not found"):
        fork.choose_target("native")


def test_the_toolkit_is_one_that_the_driver_can_run_and_that_compiles_the_patches(nvcc, driver):
    driver((8, 6), version="550.1")
    nvcc("11.7", "86")
    with pytest.raises(BuildError, match=r"11\.7.* too old"):
        fork.choose_target(None)
    newest, suited = nvcc("13.0", "86"), nvcc("12.4", "86")
    assert f"-DCMAKE_CUDA_COMPILER={suited}" in fork.choose_target(None).flags
    driver((8, 6), version="580.1")
    assert f"-DCMAKE_CUDA_COMPILER={newest}" in fork.choose_target(None).flags


def test_a_compiler_is_fetched_once_for_a_driver_that_can_run_it(
    nvcc, driver, home, tmp_path, monkeypatch
):
    driver((8, 6))
    script = nvcc("13.0", "86")
    write_wheel(tmp_path, "nvidia_cuda_nvcc", {"bin/nvcc": script.read_text()})
    script.unlink()
    nvcc("11.5", "86")
    write_wheel(tmp_path, "nvidia_cuda_runtime", {"lib/libcudart.so.13": ""})
    for name in ("cuda_crt", "nvvm", "cuda_cccl"):
        write_wheel(tmp_path, f"nvidia_{name}", {})
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    flags = fork.choose_target(None).flags
    assert f"-DCMAKE_CUDA_COMPILER={home}/cuda/nvcc-13.0/nvidia/cu13/bin/nvcc" in flags
    monkeypatch.delenv("PIP_FIND_LINKS")
    assert fork.choose_target(None).flags == flags


def test_only_the_cards_that_cuda_shows_are_counted(driver, monkeypatch):
    driver((6, 1), (8, 6))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    cuda = SimpleNamespace(
        cuInit=lambda _: 0,
        cuDeviceGetCount=lambda count: setattr(count._obj, "value", 1),
        cuDeviceGetUuid=lambda name, _: setattr(name, "raw", uuid.UUID(int=1).bytes),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: cuda)
    assert (machine.card_architectures(), len(machine.cards())) == (("86",), 1)
    cuda.cuInit = lambda _: 100  # no device
    assert machine.cards() == []


def test_under_wsl_the_driver_s_library_is_loaded_from_its_folder(driver, tmp_path, monkeypatch):
    loaded = []
    monkeypatch.setattr(ctypes, "CDLL", loaded.append)
    monkeypatch.setattr(machine, "WSL_LIBRARY", tmp_path / "libnvidia-ml.so.1")
    driver((8, 6))
    assert (machine.card_is_shared(), loaded) == (False, [])
    machine.WSL_LIBRARY.touch()
    assert machine.cards() and machine.card_is_shared()
    assert loaded == [str(machine.WSL_LIBRARY)]


def test_an_older_compiler_becomes_the_host_when_the_default_is_too_new(nvcc, programs):
    nvcc("12.0", "86", "*g++-9*|*g++-12*) ;; *) echo '#error unsupported GNU version'; exit 1;;")
    programs("bin/g++-14", "")
    with pytest.raises(BuildError, match="unsupported GNU version"):
        fork.choose_target("86")
    programs("bin/g++-9", "")
    newest_accepted = programs("bin/g++-12", "")
    assert f"-DCMAKE_CUDA_HOST_COMPILER={newest_accepted}" in fork.choose_target("86").flags


def test_flags_follow_the_toolkit_and_how_the_card_was_named(nvcc, driver):
    driver((8, 6))
    root = nvcc("13.0", "86 89").parent.parent
    named = fork.choose_target("8.9, 86-virtual")
    assert "-DCMAKE_CUDA_ARCHITECTURES=86-virtual;89" in named.flags and named.portable
    assert "-DGGML_CUDA_NO_VMM=ON" in named.flags

    (root / "lib64/stubs").mkdir(parents=True)
    (root / "lib64/stubs/libcuda.so").touch()
    detected = fork.choose_target(None)
    assert "-DCMAKE_CUDA_ARCHITECTURES=86" in detected.flags and not detected.portable
    assert "-DGGML_CUDA_NO_VMM=ON" not in detected.flags


def test_cublas_and_nvml_are_installed_once_for_a_toolkit_without_them(
    nvcc, home, tmp_path, monkeypatch
):
    nvcc("13.0", "86", "*cublas_v2.h*|*nvml.h*) exit 1;;")
    wheels = {
        "nvidia_cublas": ["include/cublas_v2.h", "lib/libcublas.so.13", "lib/libcublasLt.so.13"],
        "nvidia_nvml_dev": ["include/nvml.h"],
    }
    for name, files in wheels.items():
        write_wheel(tmp_path, name, dict.fromkeys(files, ""))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    flags = fork.choose_target("86").flags
    supplied = home / "cuda/13.0/nvidia/cu13"
    assert f"-DCMAKE_CUDA_FLAGS='-I{supplied}/include'" in flags
    assert f"-DCUDA_cublasLt_LIBRARY={supplied}/lib/libcublasLt.so.13" in flags
    assert toolkits.supplied_libraries("13.0") == [supplied / "lib"]
    monkeypatch.delenv("PIP_FIND_LINKS")
    assert fork.choose_target("86").flags == flags


@pytest.mark.parametrize("text", ["", "ampere", "3060", "8", "86-fast", "86;$(x)"])
def test_what_is_not_an_architecture(text):
    with pytest.raises(InputError):
        toolkits.parse_architectures(text)


@pytest.mark.parametrize(
    ("built", "card", "runs"),
    [
        ("86", "90", True),
        ("86-real", "89", True),
        ("86-real", "90", False),
        ("89", "86", False),
        ("120", "121", False),
    ],
)
def test_which_cards_a_build_runs_on(built, card, runs):
    assert toolkits.runs_on(built, card) is runs
