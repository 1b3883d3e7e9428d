import pytest

from gguf_graft.engine.backends.cpu import CPU
from gguf_graft.engine.backends.cuda import CUDA
from gguf_graft.host.machine import GIB, compile_jobs, usable_cores, usable_memory


def test_jobs_are_capped_by_memory():
    assert compile_jobs(32, 8 * GIB, CUDA.compiler_memory) == 3
    assert compile_jobs(32, 8 * GIB, CPU.compiler_memory) == 5
    assert compile_jobs(2, 64 * GIB, CUDA.compiler_memory) == 2
    assert compile_jobs(32, GIB, CUDA.compiler_memory) == 1


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/outer/inner",
            "sys/fs/cgroup/outer/inner/memory.max": "max",
            "sys/fs/cgroup/outer/inner/cpu.max": "max 100000",
            "sys/fs/cgroup/outer/memory.max": "4096",
            "sys/fs/cgroup/outer/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/hidden\n1:cpu,cpuacct:/job",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_control_groups_limit_memory_and_cores(tmp_path, files):
    assert usable_memory(tmp_path) > 4096
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (usable_memory(tmp_path), usable_cores(tmp_path)) == (4096, 1)
