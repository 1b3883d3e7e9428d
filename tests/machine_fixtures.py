"""A tiny cmake project with llama.cpp's target names, so that build logic runs for real."""

import uuid
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from gguf_graft.host import vulkan

PROJECT = {
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.14)
project(tiny C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
file(GLOB SOURCES lib/*.c)
add_library(llama ${SOURCES})
set_target_properties(llama PROPERTIES VERSION 1.2.3 SOVERSION 1)
add_library(main OBJECT main.c)
foreach(name llama-server llama-bench llama-quantize llama-gguf-split llama-perplexity test-extra)
    add_executable(${name} $<TARGET_OBJECTS:main>)
    target_link_libraries(${name} llama)
endforeach()
""",
    "lib/answer.c": "int answer(void) { return 1; }\n",
    "lib/other.c": "int other(void) { return 0; }\n",
    "main.c": '#include <stdio.h>\nint answer(void);\nint main(void) { printf("%d", answer()); }\n',
}


@pytest.fixture
def home(tmp_path, monkeypatch) -> Path:
    folder = tmp_path / "дом graft"
    monkeypatch.setenv("GRAFT_HOME", str(folder))
    return folder


@pytest.fixture
def project(tmp_path, home) -> Path:
    root = tmp_path / "tiny"
    for name, text in PROJECT.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def programs(tmp_path, monkeypatch, driver):
    """Make shell scripts that stand in for programs. PATH holds only their folders, in order."""
    folders: dict[str, None] = {}
    monkeypatch.setenv("PATH", "")

    def make(path: str, script: str) -> Path:
        program = tmp_path / path
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        folders[str(program.parent)] = None
        monkeypatch.setenv("PATH", ":".join(folders))
        return program

    return make


@pytest.fixture
def driver(monkeypatch):
    """Stand in for NVIDIA's driver: with an RTX 3060 of each compute capability, or a fault."""

    def install(*capabilities, version="580.65", fault=None, display=False):
        def start():
            if fault:
                raise pynvml.NVMLError(fault)

        def capability(index):
            if capabilities[index] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return capabilities[index]

        memory = SimpleNamespace(total=12288 << 20, free=11900 << 20)
        users = [
            SimpleNamespace(pid=7, usedGpuMemory=5),
            SimpleNamespace(pid=8, usedGpuMemory=None),
        ]
        for name, answer in {
            "Init": start,
            "SystemGetDriverVersion": lambda: version,
            "DeviceGetCount": lambda: len(capabilities),
            "DeviceGetHandleByIndex": lambda index: index,
            "DeviceGetCudaComputeCapability": capability,
            "DeviceGetUUID": lambda index: f"GPU-{uuid.UUID(int=index)}",
            "DeviceGetDisplayActive": lambda _: display,
            "DeviceGetName": lambda _: "RTX 3060",
            "DeviceGetMemoryInfo": lambda _: memory,
            "DeviceGetComputeRunningProcesses": lambda _: users,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", answer)

    monkeypatch.setattr(vulkan, "devices", list)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    install(fault=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    return install
