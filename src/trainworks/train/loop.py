"""The one training loop, for every objective and any number of ranks."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence

import torch

from trainworks.data.example import Example
from trainworks.data.order import Order
from trainworks.data.shards import Shard
from trainworks.errors import Interrupted, UserError
from trainworks.files import append_line
from trainworks.objectives.objective import Setting
from trainworks.parallel.world import World
from trainworks.train.checkpoint import Checkpoints
from trainworks.train.metrics import Metrics, read_metrics, rewind, summarize
from trainworks.train.optimizer import build_optimizer, lr_factor, set_lr
from trainworks.train.policy import save_policy, starting_policy
from trainworks.train.routing import Routing
from trainworks.train.run import OBJECTIVES, Run
from trainworks.train.step import accumulate, update

log = logging.getLogger(__name__)


class Trainer:
    """A step's examples depend on the seed and the step alone, never on the plan or the ranks."""

    def __init__(self, run: Run, world: World) -> None:
        self.run, self.world, self.config = run, world, run.config
        self.policy = starting_policy(run, world)
        setting = Setting(self.policy, run.tokenizer, run.work, run.seed)
        self.objective = OBJECTIVES[type(self.config)](self.config, setting)

        shard = Shard(run.data / "train")
        self.order = Order(shard, self.config.batch_size, run.seed, self.config.shuffle)
        self.steps = self.config.total_steps(self.order.steps_per_epoch)
        visited = (row for step in range(self.steps) for row in self.order.rows(step))
        self.read = self.objective.open(shard, visited)
        held_out = {path.name: Shard(path) for path in sorted(run.data.glob("validation/*"))}
        self.validation = {
            name: (self.objective.open(held, range(len(held))), range(len(held)))
            for name, held in held_out.items()
        }

        self.optimizer = build_optimizer(self.policy.model, self.config.optimizer)
        self.routing = Routing(self.policy.model, self.config.router, world)
        self.checkpoints = Checkpoints(
            run.work / "checkpoints", self.policy.model, self.optimizer, world
        )

    def train(self, stop_requested: Callable[[], bool] = lambda: False) -> Metrics:
        """Resume if there is a checkpoint, train to the end and export. Returns a summary."""
        config, path = self.config, self.run.work / "metrics.jsonl"
        done = self.checkpoints.resume()
        if self.world.leads:
            rewind(path, done)
        for step in range(done + 1, self.steps + 1):
            metrics, last = self.step(step), step == self.steps
            if last or step % config.validate_every == 0:
                metrics |= self.validate()
            if self.world.leads:
                append_line(path, metrics)
                if concern := self.objective.concern(metrics):
                    log.warning("Step %d: %s", step, concern)
            stop = not last and self.world.any(stop_requested())
            if stop or step % config.checkpoint.every == 0:
                self.checkpoints.save(step, config.checkpoint.keep)
            if stop:
                raise Interrupted(f"Stopped on request, with step {step} saved.")
        save_policy(self.policy, self.run, self.steps)
        if not self.world.leads:
            return {}
        shutil.copyfile(path, self.run.out / "metrics.jsonl")
        return summarize(read_metrics(path))

    def step(self, step: int) -> Metrics:
        """Take optimizer step number `step`, counted from 1."""
        started = time.perf_counter()
        lr = self.config.optimizer.lr * lr_factor(self.config.schedule, step - 1, self.steps)
        set_lr(self.optimizer, lr)
        self.policy.model.noise_seed = (self.run.seed, step)
        totals = self._pass(self.read, self.order.rows(step - 1), step)
        grad_norm = update(self.policy, self.optimizer, self.config.optimizer.clip).item()
        metrics = {name: total / count for name, (total, count) in totals.items()}
        metrics |= self.routing.finish()
        if not math.isfinite(metrics["loss"] + grad_norm):
            raise UserError(
                f"Step {step} has loss {metrics['loss']} and gradient norm {grad_norm}, so "
                "training stopped with its checkpoints intact. Lower optimizer.lr."
            )
        return {"step": step, "steps": self.steps, **metrics, "grad_norm": grad_norm, "lr": lr} | {
            "tokens": int(metrics["tokens"]),
            "seconds": time.perf_counter() - started,
            "time": time.time(),
        }

    @torch.no_grad()
    def validate(self) -> Metrics:
        """The objective's averages over all held-out rows, and by source if there are several."""
        sums: dict[str, torch.Tensor] = {}
        size = self.config.batch_size
        for source, (read, rows) in self.validation.items():
            suffixes = ["", f"/{source}"] if len(self.validation) > 1 else [""]
            for start in rows[::size]:
                for name, pair in self._pass(read, rows[start : start + size], 0).items():
                    for key in (f"val_{name}{suffix}" for suffix in suffixes if name != "tokens"):
                        sums[key] = sums.get(key, 0) + torch.tensor(pair, dtype=torch.float64)
        return {key: float(total / count) for key, (total, count) in sums.items()}

    def _pass(
        self, read: Callable[[int], Example], rows: Sequence[int], step: int
    ) -> dict[str, tuple[float, float]]:
        """Run this rank's share of `rows`. Returns each metric's total and count over all ranks."""
        objective, world = self.objective, self.world
        mine = world.share(list(enumerate(rows)))
        seeds = [(self.run.seed, step, place, row) for place, row in mine]
        examples, averages = objective.collect([read(row) for _, row in mine], seeds)
        count, tokens = world.sum(
            [sum(map(objective.count, examples)), sum(example.size for example in examples)]
        )
        count = max(count, 1)  # a pack of one-token documents has no targets
        self.routing.begin(tokens)
        sums = accumulate(self.policy, objective, self.policy.micro_batches(examples), count)
        names = ("loss", *objective.metrics)
        totals = {
            n: (total, count) for n, total in zip(names, world.sum(sums.tolist()), strict=True)
        }
        for name, pair in averages.items():
            total, number = world.sum([float(value) for value in pair])
            totals[name] = (total, number)
        return totals | {"tokens": (tokens, 1)}
