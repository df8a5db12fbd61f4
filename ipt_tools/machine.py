"""The cores, memory and device that a command has. A container or a cluster may limit them."""

import os
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import joblib
import torch

DEFAULT_MEMORY_BYTES = 8e9  # This is assumed on Windows, where Python does not report memory.
PROCESS_CGROUPS_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
SLURM_UNIT_BYTES = 2**20


@cache
def count_cores() -> int:
    """The number of usable cores. Unlike `os.process_cpu_count`, joblib respects CPU quotas."""
    return int(joblib.cpu_count())


@cache
def read_memory_limit() -> float:
    """The usable memory in bytes: the lowest of the physical, cgroup and SLURM job limits."""
    if not hasattr(os, "sysconf"):
        return DEFAULT_MEMORY_BYTES
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical_bytes, *read_cgroup_limits(), read_slurm_limit() or physical_bytes])


def read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's control group and of its ancestors."""
    lines = PROCESS_CGROUPS_PATH.read_text().splitlines() if PROCESS_CGROUPS_PATH.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for directory in group, *group.parents:
            if controllers == "":  # cgroup v2
                limit_path = CGROUP_ROOT / directory / "memory.max"
            elif "memory" in controllers.split(","):  # cgroup v1
                limit_path = CGROUP_ROOT / controllers / directory / "memory.limit_in_bytes"
            else:
                continue
            limit = limit_path.read_text().strip() if os.access(limit_path, os.R_OK) else "max"
            if limit.isdecimal():
                yield int(limit)


def read_slurm_limit() -> int:
    """The bytes that a SLURM job requested, or 0 outside one. Some clusters set no cgroup."""
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    per_core = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    core_count = int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    return SLURM_UNIT_BYTES * (per_node or per_core * core_count)


def describe_device(device: torch.device) -> str:
    """The model name of a CUDA `device`, or a CPU's instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    architecture = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return f"{device} ({architecture}), threads: {torch.get_num_threads()}"
