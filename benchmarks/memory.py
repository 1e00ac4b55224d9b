"""How long the memory estimator takes, in CPU seconds: python benchmarks/memory.py"""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

LARGE = "llama3-70b --gpu h100 --dp 64 --seq-len 8192 --batch-size 128 --recompute full"
MANY = "llama3-8b --gpu h100 --dp 8 --seq-len 2048,4096,8192 --micro-batch 1,2,4"


def command(words: str) -> None:
    """The whole process, imports included."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    call = [sys.executable, "-m", "trainworks", "memory", *words.split()]
    printed = subprocess.run(call, check=True, capture_output=True, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{words}\n  {printed.splitlines()[-1]}")
    print(f"  {seconds:.1f} s, at most {after.ru_maxrss / 2**20:.2f} GiB resident")


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.process_time()
    yield
    print(f"{what}: {time.process_time() - start:.2f} s")


def page() -> None:
    """The two requests that the page makes after a change."""
    from fastapi.testclient import TestClient

    from trainworks.web.app import build_app

    client = TestClient(build_app({}), base_url="http://127.0.0.1")
    fields: dict[str, object] = {"model": "llama3-8b", "gpu": "h100", "dp": 8, "batch_size": 128}
    changes = {"seq_len": 4096}, {"seq_len": 3000}, {"micro_batch": 2}, {"gpu": "h200"}
    for change in (*changes, {"recompute": "full"}):
        fields |= change
        for path in ("estimate?quick=true", "plans"):
            with timed(f"{change} {path}"):
                client.post(f"/api/{path}", json=fields).raise_for_status()


if __name__ == "__main__":
    command(f"estimate {LARGE}")
    command(f"search {MANY}")
    page()
