"""Causal attention over one sequence that is split across processes, checked against one process.

pip install ".[torch]"
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ring_attention.py
"""

import os

import torch
import torch.distributed as dist

import framework
from framework.distributed import gather_sequence, ring_attention, shard_sequence

TOKENS = 1001  # need not divide by the number of ranks


def compare_with_one_process(device: torch.device) -> None:
    # Only the check below needs the whole sequence. A model would shard its token ids.
    torch.manual_seed(0)
    whole = [torch.randn(1, TOKENS, heads, 32).to(device).requires_grad_() for heads in (4, 2, 2)]
    query, key, value = (shard_sequence(x.detach()).requires_grad_() for x in whole)

    out = ring_attention(query, key, value, causal=True)
    out.square().sum().backward()

    expected = framework.attention(*whole, causal=True)
    expected.square().sum().backward()
    for name, shard, truth in (("output", out, expected), ("key.grad", key.grad, whole[1].grad)):
        error = ((gather_sequence(shard) - truth).norm() / truth.norm()).item()
        if dist.get_rank() == 0:
            print(f"{name}: relative error {error:.1e} on {dist.get_world_size()} ranks")
        assert error < 4e-5


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    compare_with_one_process(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
