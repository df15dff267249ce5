"""`map` on all cores, in order, and in flat memory."""

import ctypes
import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
PR_SET_PDEATHSIG = 1
worker_function: Callable[[Any], Any]


def start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global worker_function
    worker_function = function
    # Even a parent that is killed takes its workers with it.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def work(item: Any) -> Any:
    return worker_function(item)


def parallel_map(stack: ExitStack, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """The workers are forked, so `function` is never pickled. They end with `stack`."""
    items = iter(items)
    first = list(itertools.islice(items, len(os.sched_getaffinity(0))))
    items = itertools.chain(first, items)
    if len(first) < 2:
        yield from map(function, items)
        return
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(len(first), context, start_worker, (function, os.getpid()))
    # After an error or Ctrl-C, nobody waits for a worker that is deep in a long record.
    stack.push(lambda failure, *_: pool.shutdown(wait=not failure, cancel_futures=True))
    # The first task forks the workers. They keep this mask, and so leave Ctrl-C to the parent.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        pool.submit(int)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 3 * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise SystemExit("a worker was killed, perhaps for lack of memory") from None
