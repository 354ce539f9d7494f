"""This library, on NumPy arrays in its usual layout."""

import functools

import numpy as np

import framework
from benchmarks.best.problem import Prepared, Problem, aligned


def attention(problem: Problem) -> Prepared:
    window = (problem.window - 1, 0) if problem.window else None
    arrays = map(aligned, problem[:3])
    call = functools.partial(framework.attention, *arrays, causal=problem.causal, window=window)
    return Prepared(call, np.asarray)


def at_high(problem: Problem) -> Prepared:
    call, read = attention(problem)
    return Prepared(framework.precision("high")(call), read)
