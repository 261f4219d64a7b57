"""Work over fixed shards of samples, on several threads, with results in shard order."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from quantscope.core.errors import InputError

# Fixed, so that sums are added in the same order however many threads there are.
SHARD_SAMPLES = 4
# Each thread holds a sample's tensors, so more than this must be asked for.
_MAX_DEFAULT_THREADS = 8

Result = TypeVar("Result")


def thread_count() -> int:
    """`QUANTSCOPE_THREADS`, or the cores that this process may use."""
    setting = os.environ.get("QUANTSCOPE_THREADS")
    if setting:
        if not setting.isdecimal() or int(setting) < 1:
            raise InputError(f"QUANTSCOPE_THREADS is {setting!r}. Set it to a whole number above 0, or unset it.")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_DEFAULT_THREADS)


def map_shards(work: Callable[[range], Result], positions: range, label: str | None = None) -> Iterator[Result]:
    """Call `work` on each shard of `positions`. With a `label`, show progress on stderr."""
    threads = thread_count()
    pending: deque[tuple[int, Future[Result]]] = deque()
    # A log file gets a line now and then, not a redraw ten times a second.
    interval = 0.1 if sys.stderr.isatty() else 15
    bar = tqdm(
        total=len(positions),
        desc=label,
        unit=" samples",
        disable=not (label and positions),
        mininterval=interval,
        leave=False,
        delay=interval,
    )

    def oldest() -> Result:
        size, future = pending.popleft()
        result = future.result()
        bar.update(size)
        return result

    pool = ThreadPoolExecutor(threads)
    try:
        for start in range(0, len(positions), SHARD_SAMPLES):
            shard = positions[start : start + SHARD_SAMPLES]
            pending.append((len(shard), pool.submit(work, shard)))
            if len(pending) > 2 * threads:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
        bar.close()
