"""Samples a worker's memory, threads and file descriptors, and checks that they do not grow with the faults."""

import os
from itertools import batched
from pathlib import Path
from statistics import median
from typing import NamedTuple

MAX_GROWTH = 1.05
"""Of the median of the last quarter of the samples, relative to that of the second. The first is the warm-up."""
MAX_MB_PER_PARTITION = 2
"""A partition that a fault adds is more to serve, not a leak: its stage, its Kafka buffers and the tasks it moves."""
_MIN_SAMPLE_COUNT = 20


class ResourceUsage(NamedTuple):
    memory_mb: float
    thread_count: int
    descriptor_count: int
    partition_count: int

    def __str__(self):
        return "{:.1f} MB, {:.0f} threads, {:.0f} descriptors, {:.0f} partitions".format(*self)


def read_resource_usage(pid, partition_count):
    resident_pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    counts = (len(list(Path(f"/proc/{pid}/{name}").iterdir())) for name in ("task", "fd"))
    return ResourceUsage(resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6, *counts, partition_count)


def check_usage_is_flat(samples):
    """It compares medians, since one sample also depends on which partitions the worker has just served."""
    if len(samples) < _MIN_SAMPLE_COUNT:
        print(f"resource usage is not checked in a run of fewer than {_MIN_SAMPLE_COUNT} faults")
        return
    quarters = batched(samples[len(samples) % 4 :], len(samples) // 4, strict=True)
    medians = [ResourceUsage(*map(median, zip(*quarter, strict=True))) for quarter in quarters]
    for number, usage in enumerate(medians, 1):
        print(f"median of quarter {number}: {usage}")
    added_count = medians[3].partition_count - medians[1].partition_count
    assert medians[3].memory_mb <= MAX_GROWTH * medians[1].memory_mb + MAX_MB_PER_PARTITION * added_count
    # The event loop starts up to six threads on demand.
    assert medians[3].thread_count <= medians[1].thread_count + 6
    assert medians[3].descriptor_count <= medians[1].descriptor_count + 6
