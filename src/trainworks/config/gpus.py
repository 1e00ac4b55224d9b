"""Common GPUs, for planning without one at hand."""

from typing import NamedTuple

from trainworks.errors import ConfigError, suggestion


class Gpu(NamedTuple):
    """`gib` is rounded down from what a program can allocate. The rates are the makers' peaks."""

    gib: int
    teraflops: float  # dense bf16
    memory_rate: float  # GB/s
    link_rate: float  # GB/s each way, to the node's other GPUs


GPUS = {
    "a10": Gpu(22, 125, 600, 32),
    "a100-40gb": Gpu(39, 312, 1555, 300),
    "a100-80gb": Gpu(79, 312, 2039, 300),
    "a40": Gpu(44, 150, 696, 32),
    "b200": Gpu(178, 2250, 8000, 900),
    "h100": Gpu(79, 989, 3350, 450),
    "h200": Gpu(139, 989, 4800, 450),
    "l4": Gpu(22, 121, 300, 32),
    "l40s": Gpu(44, 362, 864, 32),
    "rtx3090": Gpu(23, 71, 936, 32),
    "rtx4090": Gpu(23, 165, 1008, 32),
    "rtx5090": Gpu(31, 209, 1792, 64),
    "rtxa6000": Gpu(47, 155, 768, 32),
}


def check_gpu(name: str | None) -> None:
    if name is not None and name not in GPUS:
        hint = suggestion(name.lower(), GPUS)
        raise ConfigError("gpu", f"{name!r} is not one of {', '.join(GPUS)}.{hint}")


def recognize(model: str, gib: float) -> str | None:
    """The entry for a GPU as its driver names it, such as "NVIDIA A100-SXM4-80GB"."""
    words = model.lower().replace("rtx ", "rtx").replace("-", " ").split()
    alike = [name for name in GPUS if name.split("-")[0] in words]
    return min(alike, key=lambda name: abs(GPUS[name].gib - gib), default=None)
