"""The model that a run trains: where it starts, and what is saved of it at the end."""

import logging
from pathlib import Path

from trainworks.config.section import plain
from trainworks.data.shards import Shard
from trainworks.data.tokenizer import read_tokens
from trainworks.model.adapter import export_adapter
from trainworks.model.card import write_card
from trainworks.model.export import export
from trainworks.model.families import config_notes, read_spec
from trainworks.model.untrained import with_untrained_tokens
from trainworks.model.weights import initialize, load_weights
from trainworks.parallel.replica import Replica
from trainworks.parallel.world import World
from trainworks.train.run import Run

log = logging.getLogger(__name__)


def starting_policy(run: Run, world: World) -> Replica:
    if isinstance(run.start, Path):
        spec = read_spec(run.start, read_tokens(run.tokenizer).vocab_size)
        lora = with_untrained_tokens(run.config.lora, run.start, run.tokenizer)
        policy = Replica(spec, run.plan, world, lora=lora)
        load_weights(policy.allocate(), run.start, run.seed)
        for note in config_notes(run.start):
            log.warning("%s", note)
    else:
        policy = Replica(run.start, run.plan, world, lora=run.config.lora)
        initialize(policy.allocate(), run.seed)
    parameters = list(policy.model.parameters())
    log.info(
        "Training %s of %s parameters on %d x %s in %s, up to %d tokens at a time.",
        f"{sum(parameter.numel() for parameter in parameters if parameter.requires_grad):,}",
        f"{sum(parameter.numel() for parameter in parameters):,}",
        *(world.size, world.device.type, run.plan.precision, run.plan.micro_batch_tokens),
    )
    forms = policy.model.operators(world.device, policy.dtype)
    log.info("Operators: %s.", ", ".join(f"{name} {form}" for name, form in forms.items()))
    return policy


def save_policy(policy: Replica, run: Run, steps: int) -> None:
    """Write `model/`, and under LoRA `adapter/` beside it. Every rank must call this."""
    model, leads = policy.model, policy.world.leads
    start = run.start if isinstance(run.start, Path) else None
    export(model, run.tokenizer, run.out / "model", write=leads, fetch=policy.fetch)
    if model.lora.rank:
        base = run.base or (str(start) if start else None)
        export_adapter(model, base, run.out / "adapter", write=leads, fetch=policy.fetch)
    if leads:
        stage = {
            "stage": type(run.config).__name__.removesuffix("Config").lower(),
            "steps": steps,
            "seed": run.seed,
            "data": Shard(run.data / "train").fingerprint,
            "settings": plain(run.config, execution=False),
        }
        base = run.base or (start.name if start else None)
        write_card(run.out / "model", model.spec, start, base, stage)
