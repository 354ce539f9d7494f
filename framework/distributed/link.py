"""Messages around a ring of processes. No wait is longer than the timeout."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.distributed.groups import membership

Value = TypeVar("Value")
_NOTE_BYTES = 4096
_COMPLAINT_LENGTH = 300  # even if every character is escaped, it fits in a note


class Link:
    """Each rank sends to the next and receives from the one before."""

    def __init__(self, caller: str, group: Any, timeout: float, like: object) -> None:
        self.rank, self.size = membership(caller, group)
        if not (isinstance(timeout, int | float) and 0.001 <= timeout < math.inf):
            raise ValueError(f"{caller}: timeout must be 0.001 seconds or more, got {timeout!r}")
        self.caller, self.group, self.timeout = caller, group, timeout
        # Notes travel on the host where the group can, which spares the GPU a wait.
        self.note_device = torch.device("cpu")
        if "cpu:" not in dist.get_backend_config(group):
            is_cuda = isinstance(like, torch.Tensor) and like.is_cuda
            self.note_device = like.device if is_cuda else torch.device("cuda")  # type: ignore[attr-defined]

    def origin(self, step: int) -> int:
        """The rank whose data is here after this many hops."""
        return (self.rank - step) % self.size

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.caller}: rank {self.rank} lost touch with rank {self.origin(1)} or "
                f"{self.origin(-1)}. A rank has died, or did not make this call within "
                f"{self.timeout} s. The group cannot be used again. Cause: {error}"
            ) from error

    def hop(
        self, outgoing: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]
    ) -> Callable[[], list[torch.Tensor]]:
        """Start to pass tensors on, and to receive ones of `shapes`. Gives a way to wait."""
        if self.size == 1:
            return lambda: list(outgoing)
        sent = [tensor.contiguous() for tensor in outgoing]
        received = [tensor.new_empty(shape) for tensor, shape in zip(sent, shapes, strict=True)]
        messages = [
            dist.P2POp(action, tensor, group=self.group, group_peer=self.origin(step))
            for action, tensors, step in ((dist.irecv, received, 1), (dist.isend, sent, -1))
            for tensor in tensors
            if tensor.numel()
        ]
        with self._reporting():
            transfers = dist.batch_isend_irecv(messages) if messages else []

        def wait() -> list[torch.Tensor]:
            with self._reporting():
                for transfer in transfers:
                    transfer.wait(timedelta(seconds=self.timeout))
            sent.clear()  # they had to outlive their transfers
            return received

        return wait

    def collect(self, own: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """Every rank's tensor, in rank order. `shapes` has the shape of each."""
        found = {self.rank: own}
        for step in range(1, self.size):
            source, latest = self.origin(step), found[self.origin(step - 1)]
            (found[source],) = self.hop([latest.detach()], [shapes[source]])()
        return [found[rank] for rank in range(self.size)]

    def agree(self, describe: Callable[[], tuple[dict[str, Any], Value]]) -> list[Value]:
        """Each rank's own value, once all ranks have made a valid call with the same settings.

        `describe` checks this rank's arguments, and gives its settings and its value. If any rank's
        fails, or settings differ, every rank raises, and the group stays usable.
        """
        failure, note = None, dict[str, Any]()
        try:
            settings, value = describe()
            note = {"settings": {"call": self.caller, **settings}, "value": value}
        except (ValueError, TypeError) as error:
            failure, note = error, {"complaint": str(error)[:_COMPLAINT_LENGTH]}
        text = bytearray(json.dumps(note).encode().ljust(_NOTE_BYTES))
        own = torch.frombuffer(text, dtype=torch.uint8).to(self.note_device)
        notes = [
            json.loads(each.cpu().numpy().tobytes())
            for each in self.collect(own, [own.shape] * self.size)
        ]
        if failure is not None:
            kind = TypeError if isinstance(failure, TypeError) else ValueError
            raise kind(f"{self.caller}: {failure}") from None
        for rank, each in enumerate(notes):
            if "complaint" in each:
                raise ValueError(f"{self.caller}: rank {rank} made a bad call: {each['complaint']}")
        for name in notes[0]["settings"]:
            given = [each["settings"].get(name) for each in notes]
            if any(setting != given[0] for setting in given):
                raise ValueError(
                    f"{self.caller}: expected the same {name} on every rank, but got {given}"
                )
        return [each["value"] for each in notes]
