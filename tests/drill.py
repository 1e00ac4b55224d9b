"""A seeded fault drill: whatever is done to a run, it ends with the weights of an undisturbed one.

    python tests/drill.py --faults 32 --seed 0

The only remedy that it ever applies is to give the same command again. Requeueing needs Slurm and
filling the disk needs root; without them, those faults are left out and named.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from trainworks.files import Tail
from workspace import (
    TRAINWORKS,
    Workspace,
    can_run_slurm,
    quick,
    slurm_cluster,
    until,
    weights_digest,
)

FAULTS_PER_ROUND = 4
STEPS_PER_FAULT = 60


class Drill:
    """One two-rank training stage, made again in each round under a few faults in a row."""

    def __init__(self, folder, seed, slurm=None):
        self.chance, self.slurm = random.Random(seed), slurm
        self.user = Workspace(folder / "lab", **slurm or {})
        self.small_disk = self._mount(self.user.store.folder())
        self.steps = STEPS_PER_FAULT * (FAULTS_PER_ROUND + 3)
        self.words = [*quick("sft"), f"sft.steps={self.steps}", "sft.parallel.dp=2"]
        self.words += ["sft.checkpoint.every=10", "launcher.cpus_per_rank=1"]
        self.on_slurm, self.driver = False, None

    @staticmethod
    def _mount(folder):
        command = ["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", folder]
        return folder if os.geteuid() == 0 and subprocess.run(command).returncode == 0 else None

    def close(self):
        self.user.close()
        if self.small_disk:
            subprocess.run(["umount", "--lazy", self.small_disk], check=True)

    @property
    def faults(self):
        names = [
            "kill_driver",
            "kill_prefect",
            "kill_rank",
            "kill_during_save",
            "cancel",
            "truncate",
        ]
        return names + ["fill_disk"] * bool(self.small_disk) + ["requeue"] * bool(self.slurm)

    def run(self, faults):
        stage = self.user.run(*self.words)["sft"]
        expected, self.work = (
            weights_digest(stage["path"]),
            self.user.store.work("sft", stage["key"]),
        )
        for first in range(0, len(faults), FAULTS_PER_ROUND):
            batch = faults[first : first + FAULTS_PER_ROUND]
            self.on_slurm = "requeue" in batch
            self.start()
            for fault in batch:
                self.await_steps(self.chance.randint(21, STEPS_PER_FAULT))
                print(f"step {self.user.step('sft')}: {fault}", flush=True)
                getattr(self, fault)()
            code, out, said = self.user.finish(self.driver)
            assert code == 0, said
            path = json.loads(out)["stages"]["sft"]["path"]
            assert weights_digest(path) == expected, "the weights differ"
            steps = [line["step"] for line in Tail(Path(path, "metrics.jsonl")).read()]
            assert steps == list(range(1, self.steps + 1))
            until(lambda: not self.user.processes(), 60, "every process to end")
            print("the weights are bit-identical", flush=True)

    def start(self):
        launcher = ["launcher=slurm", "launcher.device=cpu", "launcher.stages.sft.nodes=2"]
        words = self.words + (launcher if self.on_slurm else [])
        self.driver = self.user.start(*TRAINWORKS, "run", "--json", "--force=sft", *words)

    def await_steps(self, count):
        """Until a live job has taken that many steps. No two jobs may ever be live."""
        until(self.ranks, what="a job")
        target = self.user.step("sft") + count

        def reached():
            assert self.driver.poll() is None, self.user.finish(self.driver)
            assert len({rank.cmdline()[-1] for rank in self.ranks()}) <= 1, "a duplicate job"
            return self.user.step("sft") >= target

        until(reached, what=f"step {target}")

    def ranks(self):
        if self.on_slurm:
            self.user.hurry()
        found = []
        for rank in self.user.ranks():
            with suppress(psutil.Error, IndexError):
                found += [rank] if rank.cmdline()[-1].startswith(str(self.work)) else []
        return found

    def ends(self):
        """The driver gives up, with a reason and no traceback."""
        code, _, said = self.user.finish(self.driver)
        assert code != 0 and "Traceback" not in said, said
        return said

    def kill_driver(self):
        jobs = self.user.jobs("sft")
        self.driver.kill()
        self.driver.wait()
        ranks = self.ranks()
        for rank in ranks:  # holds the job still, or it could end before a driver is up again
            rank.suspend()
        runs = len(self.user.records())
        self.start()
        until(lambda: [r for r in self.user.records()[runs:] if r.stages["sft"].state == "running"])
        for rank in ranks:
            rank.resume()
        assert self.user.jobs("sft") == jobs, "the job was not picked up"

    def kill_prefect(self):
        for server in psutil.Process(self.driver.pid).children():
            with suppress(psutil.Error):
                if "prefect.server" in " ".join(server.cmdline()):
                    server.kill()

    def kill_rank(self):
        self.chance.choice(self.ranks()).kill()
        assert "was killed" in self.ends()
        self.start()

    def kill_during_save(self):
        ranks = self.ranks()
        while not any((self.work / "checkpoints").glob("draft*/*")):
            assert self.driver.poll() is None
        for rank in ranks:
            rank.kill()
        self.ends()
        self.start()

    def cancel(self):
        if self.chance.random() < 0.5:
            os.killpg(self.driver.pid, signal.SIGINT)
        else:
            (self.user.home / "runs" / self.user.records()[-1].id / "cancel").touch()
        self.ends()
        assert self.ranks() == []
        self.start()

    def truncate(self):
        for rank in self.ranks():
            rank.kill()
        self.ends()
        newest = max(self.work.glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))
        file = self.chance.choice(sorted(newest.iterdir()))
        os.truncate(file, file.stat().st_size // 2)
        self.start()

    def fill_disk(self):
        ballast = self.small_disk / "ballast"
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while self.driver.poll() is None:  # also takes what old checkpoints give back
                with suppress(OSError):
                    file.write(bytes(2**20))
                    continue
                with suppress(subprocess.TimeoutExpired):
                    self.driver.wait(0.05)
        assert "disk is full" in self.ends()
        ballast.unlink()
        self.start()

    def requeue(self):
        (job,) = self.user.shell("squeue", "-h", "-t", "R", "-o", "%i").stdout.split()
        ranks = self.ranks()
        self.user.shell(
            *self.chance.choice([("scontrol", "requeue"), ("scancel", "--signal=USR2")]), job
        )
        psutil.wait_procs(ranks, timeout=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        slurm = stack.enter_context(slurm_cluster(folder / "slurm")) if can_run_slurm() else None
        drill = Drill(folder, args.seed, slurm)
        stack.callback(drill.close)
        faults = [drill.faults[n % len(drill.faults)] for n in range(args.faults)]
        drill.chance.shuffle(faults)
        print("Left out:", {"fill_disk", "requeue"} - set(drill.faults) or "nothing")
        drill.run(faults)
        print(f"{len(faults)} faults, and every round ended with the same weights.")


if __name__ == "__main__":
    main()
