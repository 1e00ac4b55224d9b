"""Time, arithmetic and memory of a step. Nothing here waits for the device."""

import functools
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainworks.data.example import Example
from trainworks.model.decoder import Decoder
from trainworks.model.products import LEAST_WIDTH, quick_products
from trainworks.parallel.replica import Replica

# Dense bf16 TFLOP/s, by the makers' data sheets. The first entry that a GPU's name contains counts.
_PEAKS = {"H100 NVL": 835, "H100 PCIe": 756, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class Clock:
    """On a GPU it reads events, which lie in the device's queue as the work does."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now()
        with torch.profiler.record_function(name):
            yield
        self.spans.append((name, start, self._now()))

    def read(self) -> dict[str, float]:
        """Only once the device has done the phases."""
        seconds: dict[str, float] = {}
        for name, start, end in self.spans:
            elapsed = start.elapsed_time(end) / 1000 if self.on_gpu else end - start
            seconds[name] = seconds.get(name, 0.0) + elapsed
        return seconds

    def _now(self) -> float | torch.cuda.Event:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class Flops:
    """What the model's maths calls for in a forward and a backward pass, without recomputation."""

    def __init__(self, model: Decoder) -> None:
        spec, self.per_token = model.spec, 0.0
        for weight in (p for p in model.blocks.parameters() if p.dim() > 1):
            used = spec.moe.top_k / spec.moe.experts if spec.moe and weight.dim() == 3 else 1
            self.per_token += _per_weight(weight) * weight.numel() * used * spec.loops
        self.per_target = _per_weight(model.head_weight) * model.head_weight.numel()
        self.per_pair: Counter[int | None] = Counter()  # of a query and a key, by window
        for layer in map(spec.layer, range(spec.layers)):
            self.per_pair[layer.window] += 12 * layer.heads * spec.head_size * spec.loops

    def __call__(self, examples: Iterable[Example]) -> float:
        total = 0.0
        for example in examples:
            total += example.size * self.per_token + example.targets * self.per_target
            for segment in example.segments:
                parent = segment.parent
                before = 0 if parent is None else len(example.segments[parent].tokens)
                end = before + len(segment.tokens)
                for window, cost in self.per_pair.items():
                    total += cost * (_pairs(end, window) - _pairs(before, window))
        return total


class Speed:
    def __init__(self, policy: Replica) -> None:
        self.world, self.mesh, self.flops = policy.world, policy.mesh, Flops(policy.model)
        self.peak = self.world.sum([peak_flops(self.world.device, policy.dtype)])[0]

    def facts(self, examples: Iterable[Example], passes: int) -> dict[str, float]:
        """Of a step over all ranks: its time at the devices' peak rate, and any one's memory."""
        flops = passes * self.world.sum([self.flops(examples) * self.mesh.reports])[0]
        memory = self.world.max(peak_memory(self.world.device))
        return {"ideal_seconds": flops / self.peak, "peak_memory_bytes": memory}


def _per_weight(weight: torch.Tensor) -> int:
    return 6 if weight.requires_grad else 4


def _pairs(length: int, window: int | None) -> int:
    early = min(length, window or length)
    return early * (early + 1) // 2 + (length - early) * early


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A listed GPU's rating. For any other device, the best of a few timed matrix products."""
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu and dtype == torch.bfloat16 else ""
    if rated := [
        peak for model, peak in _PEAKS.items() if f"{model} " in f"{name} ".replace("-", " ")
    ]:
        return rated[0] * 1e12
    size, times = 4096 if on_gpu else 1024 if dtype == torch.float32 else 384, []
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    for _ in range(5):
        started = time.perf_counter()
        with quick_products(device, LEAST_WIDTH):
            (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def peak_memory(device: torch.device) -> int:
    """The most bytes so far: in tensors on a GPU, and resident for the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
