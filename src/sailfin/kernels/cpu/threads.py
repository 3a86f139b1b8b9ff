"""A parallel loop for jitted code, on torch's own OpenMP team, or else on POSIX threads that last for one loop."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import jit
from .jit import at, call, claim, observe, stack, swap_float_mode
from .vectors import CACHE_LINE

TEAM = jit.record("worker parallel member create join give_way least_work")
LOOP = jit.record("arrivals member shares tasks run_task job float_mode")  # the counter is at the loop's own address
MOST_SHARES = 32
LOOP_BYTES = CACHE_LINE * (1 + MOST_SHARES)  # the record, and then each share's count of claimed tasks

# The multiply-adds that pay for waking a team, and for starting threads.
LEAST_OPENMP_WORK, LEAST_POSIX_WORK = 300_000, 10_000_000
MOST_POSIX_THREADS = 64
HANDLE_BYTES = 8 * MOST_POSIX_THREADS

_team = np.zeros(1, TEAM)
forked = False


def _address(name: str) -> int:
    """A C function among the libraries that torch loaded, or 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _work(address: int) -> int:
    loop = at(address, LOOP)
    # `torch.set_flush_denormal` reaches only the thread that calls it.
    own_mode = swap_float_mode(loop.float_mode)
    own_share = np.int32(call(loop.member, (0,))) if loop.member else claim(address)
    for offset in range(loop.shares):
        share = (own_share + offset) % loop.shares
        first, end = loop.tasks * share // loop.shares, loop.tasks * (share + 1) // loop.shares
        counter = address + CACHE_LINE * (1 + share)
        while first + observe(counter) < end:
            task = first + claim(counter)
            if task < end:
                call(loop.run_task, (loop.job, task))
    swap_float_mode(own_mode)
    return 0


@functools.cache
def team() -> int:
    """The address that `parallel_for` and `worthwhile` take."""
    _team["worker"] = jit.task(_work).address
    _team["create"], _team["join"] = _address("pthread_create"), _address("pthread_join")
    _team["member"], _team["give_way"] = _address("omp_get_thread_num"), _address("sched_yield")
    _use(0 if forked else _address("GOMP_parallel"))
    return _team.ctypes.data


def _use(parallel: int) -> None:
    _team["parallel"], _team["least_work"] = parallel, LEAST_OPENMP_WORK if parallel else LEAST_POSIX_WORK


def _leave_openmp() -> None:
    """OpenMP's threads do not survive a fork, and a child that waited for them would hang."""
    global forked
    forked = True
    _use(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


@jit.helper
def worthwhile(team_address: int, threads: int, work: int) -> int:
    """All threads or one: OpenMP would end the rest of a smaller team, and torch would have to start them again."""
    team = at(team_address, TEAM)
    return threads if work >= team.least_work and (team.parallel or team.create) else 1


@jit.helper
def give_way(team_address: int) -> None:
    """For a thread that waits, in case the one that it waits for needs its core."""
    call(at(team_address, TEAM).give_way, (0,))


@jit.helper
def parallel_for(team_address: int, threads: int, run_task: Any, job: int, tasks: int) -> None:
    """Calls `run_task(job, task)` for each task.

    A thread takes a share of its own in order, which keeps its streams and its cache warm, and then helps the others.
    """
    if threads == 1:
        for task in range(tasks):
            call(run_task, (job, task))
        return
    address = stack(LOOP_BYTES)
    team, loop = at(team_address, TEAM), at(address, LOOP)
    for line in range(1 + min(threads, MOST_SHARES)):
        at(address + CACHE_LINE * line, np.int64)[0] = 0
    loop.member, loop.shares = team.member if team.parallel else 0, min(threads, MOST_SHARES)
    loop.tasks, loop.run_task, loop.job = tasks, run_task, job
    loop.float_mode = swap_float_mode(-1)
    if team.parallel:
        call(team.parallel, (team.worker, address, threads, 0))
        return
    handles, started = stack(HANDLE_BYTES), 0
    for _ in range(min(threads - 1, MOST_POSIX_THREADS)):
        if np.int32(call(team.create, (handles + 8 * started, 0, team.worker, address))) == 0:
            started += 1
    call(team.worker, (address,))
    for index in range(started):
        call(team.join, (at(handles, np.int64)[index], 0))


def _run_tasks(team_address: int, threads: int, run_task: int, job: int, tasks: int) -> int:
    parallel_for(team_address, worthwhile(team_address, threads, (tasks - 1) * LEAST_POSIX_WORK), run_task, job, tasks)
    return 0


def run_tasks(task: Callable[[int, int], int], job: np.ndarray, tasks: int) -> None:
    """`parallel_for` from Python, for tasks that are each worth a thread."""
    jit.entry(_run_tasks)(team(), torch.get_num_threads(), jit.task(task).address, job.ctypes.data, tasks)
