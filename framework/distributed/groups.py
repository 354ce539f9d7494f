"""Process groups, and the numbers by which `ring_id` names them."""

from typing import Any

import torch.distributed as dist

from framework.kernels import collective


def membership(caller: str, group: Any) -> tuple[int, int]:
    """This process's rank in `group`, and the group's size. None is the default group."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            f"{caller}: torch.distributed is not initialised; call "
            "torch.distributed.init_process_group first"
        )
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"{caller}: this process is not a member of group")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{caller}: group must be a ProcessGroup or None, got {group!r}")
    return dist.get_rank(group), dist.get_world_size(group)


def register_ring(ring_id: int, group: Any) -> None:
    """Make the fused ops' `ring_id`, from 1 up, sum over `group`. 0 is always the default group."""
    if isinstance(ring_id, bool) or not isinstance(ring_id, int) or ring_id < 1:
        raise ValueError(f"register_ring: ring_id must be an integer from 1 up, got {ring_id!r}")
    membership("register_ring", group)
    collective.groups[ring_id] = group
