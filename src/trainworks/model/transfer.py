"""Small tables that a forward pass makes on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def sent(values: Sequence[Any], device: torch.device) -> Tensor:
    """`torch.tensor(values, device=device)` would wait for all that a GPU has in its queue."""
    return torch.tensor(values, device="cpu").to(device, non_blocking=True)
