"""Work over fixed shards of samples, on threads or on a cluster, with results in shard order."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn, TypeVar

from quantscope.core import InputError, install_advice

if TYPE_CHECKING:
    from tqdm import tqdm

    from quantscope.runtime.cluster import Cluster

# Fixed, so that sums are added in the same order however many threads or workers there are.
SHARD_SAMPLES = 4
# Each thread holds a sample's tensors, so more than this must be asked for.
_MAX_DEFAULT_THREADS = 8

Result = TypeVar("Result")
Shard = TypeVar("Shard", bound=Sequence[int])

_cluster: ContextVar["Cluster | None"] = ContextVar("cluster", default=None)
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def thread_count() -> int:
    """`QUANTSCOPE_THREADS`, or the cores that this process may use."""
    setting = os.environ.get("QUANTSCOPE_THREADS")
    if setting:
        if not setting.isdecimal() or int(setting) < 1:
            raise InputError(f"QUANTSCOPE_THREADS is {setting!r}. Set it to a whole number above 0, or unset it.")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_DEFAULT_THREADS)


@contextmanager
def scheduled_by(address: str | None) -> Iterator[None]:
    """Within the block, portable work goes to the Dask scheduler at `address`. None keeps it in this process."""
    if address is None:
        yield
        return
    try:
        from quantscope.runtime.cluster import Cluster
    except ModuleNotFoundError as error:
        raise InputError(f"--scheduler needs Dask. {install_advice('cluster')}") from error
    with closing(Cluster(address)) as cluster:
        token = _cluster.set(cluster)
        try:
            yield
        finally:
            _cluster.reset(token)


def map_shards(
    work: Callable[[range], Result],
    positions: range,
    label: str | None = None,
    *,
    portable: bool = False,
    size: int = SHARD_SAMPLES,
) -> Iterator[Result]:
    """Call `work` on each shard of `positions`. With a `label`, show progress on stderr.

    `portable` work can run in another process: it can be pickled, and it changes nothing but through its result.
    Only work whose result does not depend on where shards end may choose their `size`.
    """
    shards = [positions[start : start + size] for start in range(0, len(positions), size)]
    return _map(work, shards, label, portable)


def map_samples(
    work: Callable[[int], Result], positions: Sequence[int], label: str | None = None, *, portable: bool = False
) -> list[Result]:
    """As `map_shards`, with one sample a task: for results that are not merged, and rounds of only a few samples."""
    return list(_map(lambda shard: work(shard[0]), [(position,) for position in positions], label, portable))


def stop_if_abandoned() -> None:
    """End this thread's shard if nobody waits for it any more, as after Ctrl-C. For a step that may be slow."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError


def progress_bar(label: str | None, samples: int) -> "tqdm[NoReturn]":
    """On stderr, and only with a `label`."""
    from tqdm import tqdm

    # A log file gets a line now and then, not a redraw ten times a second.
    interval = 0.1 if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel") else 15
    return tqdm(
        None, label, samples, leave=False, mininterval=interval, delay=interval, disable=not label, unit="sample"
    )


def _map(work: Callable[[Shard], Result], shards: list[Shard], label: str | None, portable: bool) -> Iterator[Result]:
    if not shards:
        return
    cluster = _cluster.get() if portable else None
    results = cluster.map(work, shards) if cluster else _on_threads(work, shards)
    with closing(results), progress_bar(label, sum(map(len, shards))) as bar:
        for shard, result in zip(shards, results, strict=True):
            bar.update(len(shard))
            yield result


def _on_threads(work: Callable[[Shard], Result], shards: list[Shard]) -> Generator[Result, None, None]:
    threads = thread_count()
    pending: deque[Future[Result]] = deque()
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=_abandoned.set, initargs=(abandoned,))
    try:
        for shard in shards:
            pending.append(pool.submit(work, shard))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
