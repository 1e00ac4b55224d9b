"""The device that a job computes on, and how much of its memory a rank may have."""

import logging

from trainworks.config.launcher import Request
from trainworks.config.plan import Device
from trainworks.config.root import Config
from trainworks.errors import UserError
from trainworks.memory import host

log = logging.getLogger(__name__)


def stage_device(config: Config, request: Request, *, look: bool = True) -> Device:
    """With `look`, this process has such a GPU, and checks that torch can use it."""
    import torch

    if not request.gpus_per_node or config.launcher.device == "cpu":
        return "cpu"
    elsewhere = config.launcher.name == "slurm" or config.launcher.device == "cuda"
    if (not look and elsewhere) or torch.cuda.is_available():
        return "cuda"
    problem = f"The job was given a GPU, but torch {torch.__version__} can't use it."
    if config.launcher.device == "cuda":
        raise UserError(f"{problem} Install a CUDA build of torch, or set launcher.device=cpu.")
    log.warning("%s It runs on the CPU instead.", problem)
    return "cpu"


def rank_memory(config: Config, stage: str, device: Device) -> int:
    """In bytes. Local jobs that may run side by side each get their share."""
    import torch

    request, local = config.request(stage), config.launcher.name == "local"
    if config.estimate.memory_gb is not None:
        return int(config.estimate.memory_gb * 2**30)
    jobs = (config.launcher.max_jobs or 1) if local else 1
    if device == "cuda":
        gpus = max(1, len(host.gpus()))
        sharing = -(-jobs * request.ranks_per_node // gpus) if local else 1
        return torch.cuda.get_device_properties(0).total_memory // sharing
    asked = request.resources.memory_gb
    node = int(asked * 2**30) if asked else host.memory_bytes() // jobs
    return node // request.ranks_per_node
