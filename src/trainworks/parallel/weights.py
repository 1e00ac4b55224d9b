"""Where each trained weight lies among the ranks, and the gradient sums that FSDP leaves undone."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainworks.model.slices import Box, box, cut_axes, local
from trainworks.parallel.axis import Axis
from trainworks.parallel.part import Part


class Cut(NamedTuple):
    """Rank r of a group has chunk `r // stride % ways` of dimension `dim`."""

    dim: int
    ways: int
    stride: int


@dataclass(frozen=True)
class Spread:
    """How a tensor of `shape` is cut over the ranks of `axis`. Several may hold the same part."""

    shape: tuple[int, ...]
    cuts: tuple[Cut, ...]
    axis: Axis

    def part(self, rank: int) -> Box:
        return box(self.shape, [(dim, ways, rank // at % ways) for dim, ways, at in self.cuts])

    def is_first(self, rank: int) -> bool:
        """Whether no lower rank holds the same part."""
        return rank == sum(rank // stride % ways * stride for _, ways, stride in self.cuts)


@dataclass(frozen=True)
class Weight:
    name: str
    parameter: nn.Parameter
    first: bool  # of the ranks that hold this part, the one that counts and saves it
    summed_over: tuple[Axis, ...]
    matrices: Spread  # the ranks that together hold whole matrices of it


def trained_weights(model: Part) -> list[Weight]:
    trained = ((n, p) for n, p in model.named_parameters() if p.requires_grad and model.holds(n))
    return [_describe(name, parameter, model) for name, parameter in trained]


def _describe(name: str, parameter: Tensor, model: Part) -> Weight:
    mesh, cuts = model.mesh, []
    names: tuple[str, ...] = ()
    if isinstance(parameter, DTensor):
        grid, names = parameter.device_mesh, parameter.device_mesh.mesh_dim_names or ()
        strides = {"shard": mesh.tp.size, "expert_shard": mesh.parallel.ep}
        for axis, dim in cut_axes(parameter):
            cuts.append(Cut(dim, grid.size(axis), strides.get(names[axis], 1)))
    spread = matrices = Spread(tuple(parameter.shape), tuple(cuts), mesh.stage)
    first, sums = spread.is_first(mesh.stage.rank), []
    if not names:
        sums.append(mesh.stage)
    elif "expert_shard" in names:
        matrices = Spread(tuple(local(parameter).shape), (), Axis())
        if cuts[-1].dim:  # then FSDP has cut through each expert
            shape = box(parameter.shape, [(dim, ways, 0) for dim, ways, _ in cuts[:-1]])[1]
            shards = Axis.of(grid.get_group("expert_shard"))
            matrices = Spread(shape, (cuts[-1]._replace(stride=1),), shards)
    elif "cut" not in names:
        sums.append(mesh.tp)
    elif "shard" not in names:  # an adapter that tp cuts, and that FSDP doesn't stream
        sums.append(mesh.data)
    if len(stages := model.stages_of(name)) > 1:
        first = first and mesh.pp.rank == stages[0]
        sums.append(mesh.ends)
    assert isinstance(parameter, nn.Parameter)
    return Weight(name, parameter, first, tuple(a for a in sums if a.size > 1), matrices)


def finish_gradients(weights: list[Weight], axes: list[Axis]) -> None:
    """Sum each gradient over the ranks that hold partial ones. Small ones travel together."""
    for axis in axes:
        found = (w.parameter.grad for w in weights if axis in w.summed_over)
        small = []
        for grad in (local(grad) for grad in found if grad is not None):
            if grad.numel() > 2**20:
                axis.sum(grad)
            else:
                small.append(grad)
        if small:
            flat = axis.sum(torch.cat([grad.flatten() for grad in small]))
            for grad, total in zip(small, flat.split([g.numel() for g in small]), strict=True):
                grad.copy_(total.view_as(grad))
