"""A layer of experts in one call. The tokens' choices are sorted by expert, and become the rows of both projections."""

import numpy as np

from . import jit
from .driver import PLAN, multiply_rows
from .jit import at, free, malloc, stack
from .threads import parallel_for, worthwhile

CHUNK_BYTES = 16 << 20  # of both projections' results at a time
FLOAT32 = 0  # in `rows.DTYPES`

SUM = jit.record("results totals sources shares rows width tasks")
SUM_BYTES = SUM.itemsize


@jit.helper
def _sort(ids: int, weights: int, count: int, top_k: int, starts: int, experts: int, listed: int) -> int:
    """Lists the valid choices as `count` experts, `count` tokens and `count` weights. Returns how many there are."""
    chosen, places = at(ids, np.int64), at(starts, np.int64)
    for expert in range(experts + 1):
        places[expert] = 0
    for choice in range(count):
        if 0 <= chosen[choice] < experts:
            places[chosen[choice] + 1] += 1
    for expert in range(experts):
        places[expert + 1] += places[expert]
    for choice in range(count):
        expert = chosen[choice]
        if 0 <= expert < experts:
            row = places[expert]
            places[expert] += 1
            at(listed, np.int64)[row], at(listed, np.int64)[count + row] = expert, choice // top_k
            at(listed + 16 * count, np.float32)[row] = at(weights, np.float32)[choice]
    return places[experts]


def add_results(address: int, task: int) -> int:
    """A task has some columns of every token, which adds up its experts in their order whatever else is there."""
    job = at(address, SUM)
    first = job.width * task // job.tasks
    count = job.width * (task + 1) // job.tasks - first
    for row in range(job.rows):
        total = at(job.totals + 4 * (at(job.sources, np.int64)[row] * job.width + first), np.float32)
        result, share = at(job.results + 4 * (row * job.width + first), np.float32), at(job.shares, np.float32)[row]
        for column in range(count):
            total[column] += share * result[column]
    return 0


def run(
    first_plan: int,
    first_weights: int,
    down_plan: int,
    down_weights: int,
    adder: int,
    experts: int,
    x: int,
    dtype: int,
    ids: int,
    weights: int,
    count: int,
    top_k: int,
    totals: int,
    threads: int,
) -> int:
    """Adds to float32 `totals`, for `count` int64 ids and float32 weights. Returns 0 if memory ran out."""
    address, down = stack(SUM_BYTES), at(down_plan, PLAN)
    chunk = min(count, CHUNK_BYTES // (4 * (down.inputs + down.width)) + 1)
    starts = malloc(8 * (experts + 1) + 20 * count + 4 * chunk * (down.inputs + down.width))
    if not starts:
        return 0
    listed = starts + 8 * (experts + 1)
    hidden, job, done = listed + 20 * count, at(address, SUM), True
    job.results, job.totals, job.width = hidden + 4 * chunk * down.inputs, totals, down.width

    rows = _sort(ids, weights, count, top_k, starts, experts, listed)
    for first in range(0, rows, chunk):
        chosen, job.rows = listed + 8 * first, min(chunk, rows - first)
        job.sources, job.shares = chosen + 8 * count, listed + 16 * count + 4 * first
        source = (x, dtype, job.sources, job.rows, chosen)
        done = multiply_rows(first_plan, first_weights, *source, hidden, FLOAT32, dtype, threads)
        source = (hidden, FLOAT32, 0, job.rows, chosen)
        done = done and multiply_rows(down_plan, down_weights, *source, job.results, FLOAT32, dtype, threads)
        if not done:
            break
        job.tasks = worthwhile(down.team, threads, job.rows * job.width)
        parallel_for(down.team, job.tasks, adder, address, job.tasks)
    free(starts)
    return done
