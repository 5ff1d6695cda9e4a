import pytest

from jitney.model.cores import default_threads

V1 = "4:memory:/other\n3:cpu,cpuacct:/docker/abc\n"


@pytest.mark.parametrize(
    ("allowed", "groups", "files", "expected"),
    [
        (range(16), "", {}, 8),
        ([0, 8, 1], "0::/\n", {"cpu.max": "max 100000\n"}, 2),
        (range(16), "0::/\n", {"cpu.max": "350000 100000\n"}, 3),
        (range(16), "0::/a/b\n", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "600000 100000\n"}, 2),
        (range(16), "0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        # A container sees its own group as the root, whatever name the host gives it.
        (range(16), V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 4),
        (range(16), V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_follow_cores_affinity_and_quota(allowed, groups, files, expected, tmp_path, monkeypatch):
    """On 8 cores of two threads each."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed), raising=False)
    tree = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    tree |= {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == expected
