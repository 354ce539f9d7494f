"""Run causal attention on the CPU, and print the backend, the error and the time."""

import statistics
import time

import numpy as np

import framework

attend = framework.scaled_dot_product_attention
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1024, 12, 64), np.float32)
print(framework.explain(attend, q, k, v, is_causal=True))

times = []
for _ in range(21):
    start = time.perf_counter()
    out = attend(q, k, v, is_causal=True)
    times.append(time.perf_counter() - start)

exact = attend(*(x.astype(np.float64) for x in (q, k, v)), is_causal=True, backend="math")
print(f"shape {out.shape}, {out.dtype}")
print(f"error against float64: {np.linalg.norm(out - exact) / np.linalg.norm(exact):.1e}")
print(f"first call: {times[0]:.2f} s (the kernel is compiled once, then cached)")
print(f"time: {statistics.median(times[1:]) * 1e3:.1f} ms on {framework.get_num_threads()} threads")
