"""The ranks of a job as a grid of pp x dp x cp x tp, the last axis on neighbouring devices."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainworks.config.execution import ParallelConfig
from trainworks.errors import UserError
from trainworks.parallel.axis import Axis
from trainworks.parallel.world import World, lone_group

T = TypeVar("T")

_AXES = ("pp", "dp", "cp", "tp")


class Mesh:
    """Every rank must make the same meshes, and first use `dense` and `sparse`, in one order."""

    def __init__(self, parallel: ParallelConfig, world: World) -> None:
        self.parallel, self.world = parallel, world
        sizes = [getattr(parallel, name) for name in _AXES]
        self._grid = np.arange(world.size).reshape(sizes)
        self._made: dict[str, Axis] = {}
        self.replica = int(np.unravel_index(world.rank, sizes)[1])
        self.pp, self.cp, self.tp = (self._along(name) for name in ("pp", "cp", "tp"))
        self.tokens = self._along("cp", "tp")  # share a micro-batch's tokens between blocks
        self.peers = self._along("pp", "cp", "tp")  # work on the same examples
        self.data = self._along("dp", "cp")  # need the same weights
        self.stage = self._along("dp", "cp", "tp")
        self.all = self._along(*_AXES)
        self.ends = self._axis(
            self._grid[sorted({0, parallel.pp - 1})].reshape(-1, self.stage.size).T
        )

    @property
    def axes(self) -> list[Axis]:
        """The distinct groups that this rank is in."""
        return [axis for axis in self._made.values() if axis.size > 1]

    @property
    def reports(self) -> bool:
        """Whether this is the one rank among its peers whose loss is counted."""
        return self.pp.rank == self.pp.size - 1 and self.tokens.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's items, dealt so that each replica's peers together have an even share."""
        return items[self.replica :: self.parallel.dp][self.peers.rank :: self.peers.size]

    def pool(self, items: Sequence[T]) -> list[T]:
        return [item for part in self.peers.collect(list(items)) for item in part]

    @functools.cached_property
    def dense(self) -> DeviceMesh:
        return self._device_mesh(self.parallel.tp, "")

    @functools.cached_property
    def sparse(self) -> DeviceMesh:
        """The same ranks as experts see them, with ep in the place of tp."""
        return self._device_mesh(self.parallel.ep, "expert_")

    def _device_mesh(self, inner: int, prefix: str) -> DeviceMesh:
        """DDP is the case of HSDP in which each group of shards has one rank."""
        parallel, outer = self.parallel, self.stage.size // inner
        replicas = outer if parallel.sharding == "ddp" else parallel.replicas or 1
        names = tuple(prefix + name for name in ("stage", "replica", "shard", "cut"))
        shape = (parallel.pp, replicas, outer // replicas, inner)
        return init_device_mesh(self.world.device.type, shape, mesh_dim_names=names)

    def _along(self, *names: str) -> Axis:
        dims = [_AXES.index(name) for name in names]
        size = math.prod(self._grid.shape[dim] for dim in dims)
        return self._axis(np.moveaxis(self._grid, dims, range(-len(dims), 0)).reshape(-1, size))

    def _axis(self, groups: NDArray[np.int64]) -> Axis:
        if groups.shape[1] == 1:
            return Axis()
        if (key := repr(groups.tolist())) not in self._made:
            group = dist.group.WORLD
            if groups.shape[1] < self.world.size:
                group, _ = dist.new_subgroups_by_enumeration(groups.tolist())
            self._made[key] = Axis() if group is None else Axis.of(group)
        return self._made[key]


def mesh_of(parallel: ParallelConfig, world: World, *, streamed: bool = False) -> Mesh:
    """Models of one layout share a mesh, as each group takes memory on every device.

    FSDP also does the streaming of weights, for which even one rank needs a process group.
    """
    parallel = replace(parallel, dp=parallel.dp or max(1, world.size // parallel.ranks))
    if parallel.ranks != world.size:
        raise UserError(
            f"The plan is for {parallel.ranks} rank(s) (dp {parallel.dp} x cp {parallel.cp} x "
            f"tp {parallel.tp} x pp {parallel.pp}), but {world.size} were started."
        )
    if streamed and world.size == 1:
        lone_group()
    return _shared(parallel, world, dist.group.WORLD)


@functools.lru_cache(maxsize=8)
def _shared(parallel: ParallelConfig, world: World, _: object) -> Mesh:
    return Mesh(parallel, world)
