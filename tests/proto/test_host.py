import os
from types import SimpleNamespace

import psutil
import pytest

from shoal_proto import host

GIB = 1 << 30


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=40 * GIB))


def system(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_a_system_without_cgroups_gives_every_core_and_half_the_available_memory(tmp_path):
    assert host.usable_cores(tmp_path) == 16
    assert host.memory_budget_bytes(2, tmp_path) == 20 * GIB


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("0::/pod/app", {"other/cpu.max": "100000 100000"}, 16),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ("2:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_cores_follow_the_tightest_quota(tmp_path, membership, files, cores):
    assert host.usable_cores(system(tmp_path, membership, files)) == cores


def version_2(limit, used, stat="", group=""):
    return {f"{group}memory.max": limit, f"{group}memory.current": used, f"{group}memory.stat": stat}


def version_1(limit, used, stat=""):
    return {"memory/memory.limit_in_bytes": limit, "memory/memory.usage_in_bytes": used, "memory/memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "files", "budget_gib"),
    [
        ("0::/", version_2("max", GIB), 20),
        ("0::/", version_2(8 * GIB, GIB), 6),
        ("0::/", version_2(8 * GIB, 7 * GIB, f"shmem {GIB}\nactive_file {2 * GIB}\ninactive_file {4 * GIB}"), 6),
        ("0::/", version_2(60 * GIB, 0), 39),
        ("0::/", version_2(GIB // 2, 0), 0),
        ("0::/pod/app", version_2(8 * GIB, 5 * GIB, group="pod/") | version_2(6 * GIB, 0, group="pod/app/"), 2),
        ("4:memory:/docker/1", version_1(9223372036854771712, GIB), 20),
        ("4:memory:/docker/1", version_1(8 * GIB, 4 * GIB, f"inactive_file 1\ntotal_inactive_file {3 * GIB}"), 6),
    ],
)
def test_memory_follows_the_tightest_limit_and_ignores_page_cache(tmp_path, membership, files, budget_gib):
    assert host.memory_budget_bytes(2, system(tmp_path, membership, files)) == budget_gib * GIB


def test_the_loopback_interface_has_the_loopback_address():
    assert "127.0.0.1" in [each.address for each in psutil.net_if_addrs()[host.LOOPBACK_INTERFACE]]
