"""Trainworks against transformers on one CUDA device. docs/performance.md has the method."""

import argparse
import gc
import math
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.baseline import Baseline
from benchmarks.gpu.cases import CASES, Case
from benchmarks.gpu.ours import Ours
from benchmarks.report import header, row, spread

_CASE_SECONDS = {"pretrain": 170}  # what a case is allowed, to compile too
_OTHER_SECONDS = 30
_DISAGREE = "disagrees"


class Timing(NamedTuple):
    values: list[float]
    seconds: list[float]  # from the second step on, as are the next two
    tokens: list[int]
    flops: list[float]
    peak: int
    settings: str


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=3, help="timed ones, after one that is not")
    parser.add_argument("--minutes", type=float, default=8, help="start no case that may end later")
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU, as a test")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    if not options.tiny and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. --tiny tries the code on a CPU.")
    device = torch.device("cpu") if options.tiny else torch.device("cuda", 0)
    deadline, rate = time.monotonic() + 60 * options.minutes, _product_rate(device)
    name = "CPU" if options.tiny else torch.cuda.get_device_name(device)
    print(f"{name}, torch {torch.__version__}. A large product runs at {rate / 1e12:.1f} TFLOP/s.")
    header(
        *("Work", "Tokens/s", "Share of the product rate", "Speed-up", "GiB", "The baseline's"),
        *("Settings", "The baseline's"),
    )
    agreed = True
    for case in (CASES[name].tiny() if options.tiny else CASES[name] for name in options.only):
        late = time.monotonic() + _CASE_SECONDS.get(case.work, _OTHER_SECONDS) > deadline
        cells = ["no time left"] if late else _compare(case, device, 1 + options.steps, rate)
        row(f"{case.title}, {case.model}", *cells)
        agreed &= cells[0] != _DISAGREE
    if not agreed:
        raise SystemExit("The two sides' losses disagree.")


def _compare(case: Case, device: torch.device, steps: int, rate: float) -> list[str]:
    """One side after the other, as two large models don't fit at once."""
    on_gpu = device.type == "cuda"
    compile = on_gpu and case.work == "pretrain"
    ours = _timed(lambda: Ours(case, device, steps, compile), case, device, steps)
    if ours is None:
        return ["doesn't fit"]
    speeds = [tokens / seconds for tokens, seconds in zip(ours.tokens, ours.seconds, strict=True)]
    share = median(flops / s / rate for flops, s in zip(ours.flops, ours.seconds, strict=True))
    cells, size = [spread(speeds, 0), f"{share:.0%}"], f"{ours.peak / 2**30:.1f}"
    theirs = _timed(lambda: Baseline(case, device, compile, False), case, device, steps)
    theirs = theirs or _timed(lambda: Baseline(case, device, False, True), case, device, steps)
    if theirs is None:
        return [*cells, "", size, "doesn't fit", ours.settings, ""]
    pairs, tolerance = zip(ours.values, theirs.values, strict=True), 0.05 if on_gpu else 1e-4
    if not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
        return [_DISAGREE, f"{ours.values} against {theirs.values}"]
    ratios = [b / a for a, b in zip(ours.seconds, theirs.seconds, strict=True)]
    return [
        *cells,
        spread(ratios),
        size,
        f"{theirs.peak / 2**30:.1f}",
        ours.settings,
        theirs.settings,
    ]


def _timed(make: Callable[[], Any], case: Case, device: torch.device, steps: int) -> Timing | None:
    """None if it runs out of memory."""
    gc.collect()
    torch.compiler.reset()
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    found = []
    try:
        side = make()
        for step in range(steps):
            examples, started = case.examples(step), _now(device)
            value, seconds = side.step(step, examples), _now(device) - started
            found.append((value, seconds, getattr(side, "tokens", 0), getattr(side, "flops", 0)))
    except torch.OutOfMemoryError:
        return None
    values, *rest = map(list, zip(*found, strict=True))
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else 0
    return Timing(values, *(part[1:] for part in rest), peak, side.settings)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _product_rate(device: torch.device, times: int = 50) -> float:
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (128, torch.float32)
    left, right, result = torch.randn(3, size, size, dtype=dtype, device=device)
    torch.mm(left, right, out=result)
    started = _now(device)
    for _ in range(times):
        torch.mm(left, right, out=result)
    return times * 2 * size**3 / (_now(device) - started)


if __name__ == "__main__":
    main()
