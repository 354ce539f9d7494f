"""A server's attention layer: prompts and single tokens share one call, on a paged int8 cache.

python examples/serve.py
"""

import numpy as np

import framework

HEADS, KEY_HEADS, SIZE = 8, 2, 64
PAGES, PAGE_SIZE, BUDGET = 32, 16, 48  # a step takes at most BUDGET tokens


class Request:
    """Random heads stand in for a model's. The first `prompt` tokens are known from the start."""

    def __init__(self, prompt, answer):
        shape = prompt + answer, HEADS + 2 * KEY_HEADS, SIZE
        heads = np.random.default_rng(prompt).standard_normal(shape, np.float32)
        self.q, self.k, self.v = np.split(heads, [HEADS, HEADS + KEY_HEADS], axis=1)
        self.prompt, self.done, self.pages, self.outs = prompt, 0, [], []


def serve(waiting):
    """Takes in one request at each step, and yields each once it is finished."""
    keys, values = np.empty((2, PAGES, PAGE_SIZE, KEY_HEADS, SIZE), np.int8)
    scales = {name: np.empty(keys.shape[:-1], np.float32) for name in ("k_scale", "v_scale")}
    free, running = list(range(PAGES)), []
    while waiting or running:
        running += [waiting.pop(0)] if waiting else []
        table, spans, left = np.zeros((len(running), PAGES), int), [], BUDGET
        for row, request in zip(table, running, strict=True):
            count = min(max(request.prompt - request.done, 1), left)
            spans.append(slice(request.done, request.done + count))
            request.done, left = request.done + count, left - count
            while len(request.pages) * PAGE_SIZE < request.done:
                request.pages.append(free.pop())
            row[: len(request.pages)] = request.pages

        q, k, v = (
            np.concatenate([getattr(r, x)[span] for r, span in zip(running, spans, strict=True)])
            for x in "qkv"
        )
        ends = np.cumsum([0, *(span.stop - span.start for span in spans)])
        batch = {"block_table": table, "kv_lens": [r.done for r in running], "cu_seqlens_q": ends}
        framework.write_kv_cache(keys, values, k, v, **batch, **scales)
        out = framework.attention(q, keys, values, causal=True, **batch, **scales)

        for request, rows in zip(list(running), np.split(out, ends[1:-1]), strict=True):
            request.outs.append(rows)
            if request.done == len(request.q):
                running.remove(request)
                free += request.pages
                yield request


if __name__ == "__main__":
    for request in serve([Request(100, 8), Request(5, 20), Request(70, 3)]):
        alone = framework.attention(request.q[None], request.k[None], request.v[None], causal=True)
        error = np.linalg.norm(np.concatenate(request.outs) - alone[0]) / np.linalg.norm(alone)
        print(f"{request.done} tokens in {len(request.outs)} steps; int8's error: {error:.1e}")
