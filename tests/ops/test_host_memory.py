from types import SimpleNamespace

import pytest

from forerun.ops.host_memory import memory_limit

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"
CASES = {
    "no cgroups": ({}, (1000, 800)),
    "v2 without a limit": ({"proc/self/cgroup": "0::/", f"{V2}/memory.max": "max"}, (1000, 800)),
    "v2 with page cache": (
        {
            "proc/self/cgroup": "0::/",
            f"{V2}/memory.max": 500,
            f"{V2}/memory.current": 450,
            f"{V2}/memory.stat": "anon 100\nfile 350\nshmem 50\nactive_file 100\ninactive_file 200",
        },
        (500, 350),
    ),
    "v2 with a tighter parent": (
        {
            "proc/self/cgroup": "0::/pod/job",
            f"{V2}/pod/job/memory.max": 600,
            f"{V2}/pod/job/memory.current": 10,
            f"{V2}/pod/memory.high": 400,
            f"{V2}/pod/memory.current": 300,
        },
        (400, 100),
    ),
    "v2 over its limit": (
        {"proc/self/cgroup": "0::/", f"{V2}/memory.high": 100, f"{V2}/memory.current": 120},
        (100, 0),
    ),
    "v1 in a container": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            f"{V1}/memory.limit_in_bytes": 300,
            f"{V1}/memory.usage_in_bytes": 250,
            f"{V1}/memory.stat": "total_active_file 50\ntotal_inactive_file 100",
        },
        (300, 200),
    ),
    "v1 without a limit": ({"proc/self/cgroup": "4:memory:/", f"{V1}/memory.limit_in_bytes": 2**63}, (1000, 800)),
}


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_limit_is_the_tightest_of_the_host_and_its_cgroups(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000, available=800))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory_limit(tmp_path / V2, tmp_path / "proc/self/cgroup") == expected
