"""Counting the bytes that live tensors hold, operation by operation."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class Tracker(TorchDispatchMode):
    """Follows every storage that an operation returns, and keeps the peak of each phase."""

    def __init__(self) -> None:
        super().__init__()
        self.peaks: dict[str, int] = {}
        self.live = 0
        self._phase: str | None = None
        self._sizes: dict[int, int] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phase = name
        yield
        self._phase = None

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # comes back as operations on this rank's parts
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.device.type != "meta":
                self.count(leaf.untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        if self._phase is not None:
            self.peaks[self._phase] = max(self.peaks.get(self._phase, 0), self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


@contextmanager
def track() -> Iterator[Tracker]:
    tracker = Tracker()
    resize = torch.UntypedStorage.resize_
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
        # FSDP frees and regrows gathered weights this way, which is no tensor operation.
        resize(storage, size)
        tracker.count(storage)

    def uncounted_propagate(*args: Any) -> Any:
        # DTensor finds result shapes by running each operation on stand-ins of full size.
        with _disable_current_modes():
            return propagate(*args)

    with (
        patch.object(torch.UntypedStorage, "resize_", counted_resize),
        patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted_propagate),
        tracker,
    ):
        yield tracker
