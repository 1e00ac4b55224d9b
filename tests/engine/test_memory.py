from dataclasses import replace

import pytest
from torch.profiler import ProfilerActivity, profile

from tiny import CONFIGS
from trainworks.config.execution import ParallelConfig
from trainworks.config.model import ModelSpec
from trainworks.config.plan import Plan
from trainworks.data.example import Example, Segment
from trainworks.errors import UserError
from trainworks.memory.planner import choose_plan
from trainworks.memory.trace import Workload, peak_bytes, trace
from trainworks.model.weights import initialize
from trainworks.objectives.objective import Setting
from trainworks.parallel.replica import Replica
from trainworks.parallel.world import World
from trainworks.train.optimizer import Updater
from trainworks.train.run import OBJECTIVES

SPEC = ModelSpec(vocab_size=2000, layers=2, hidden_size=128, mlp_size=256)
ROWS = {
    "sft": Example((Segment.of([1] * 300, trained=True),)),
    "dpo": Example.group([1] * 200, [[2] * 60, [3] * 40]),
    "grpo": Example.group([1] * 100, []),
}


def workload(tiny, stage="sft", spec=SPEC, **settings):
    if stage == "grpo":
        settings = {"group_size": 4, "max_new_tokens": 50, "beta": 0.1} | settings
    config = CONFIGS[stage](**{"batch_size": 4} | settings)
    worst = OBJECTIVES[type(config)].worst_case(config, ROWS[stage])
    return Workload(spec, config, worst, tiny.tokenizer)


def measured_peak(work, plan, folder):
    """Two real steps, with the allocator's own events as the measure."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        policy = Replica(work.spec, plan, World())
        initialize(policy.allocate(), 0)
        objective = OBJECTIVES[type(work.config)](
            work.config, Setting(policy, work.tokenizer, folder, 0)
        )
        optimizer = Updater(policy, work.config.optimizer)
        for _ in range(2):
            objective.accumulate([work.worst] * 4, 1000)
            optimizer.step(1e-5)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("stage", ROWS)
def test_the_traced_peak_is_that_of_a_real_step(tiny, tmp_path, stage, rows):
    work = workload(tiny, stage)
    plan = Plan(micro_batch_tokens=rows * work.worst.size, rollout_prompts=4)
    traced = max(peak_bytes(work, plan).values())
    assert traced == pytest.approx(measured_peak(work, plan, tmp_path), rel=0.02)


def test_a_deep_model_is_extrapolated_from_shallow_ones(tiny):
    work = workload(tiny, spec=replace(SPEC, layers=9), batch_size=1)
    assert peak_bytes(work, Plan()) == pytest.approx(trace(work, Plan()), rel=0.005)


@pytest.mark.parametrize("stage", ROWS)
def test_sharding_divides_the_optimizer_state(tiny, stage):
    one = trace(workload(tiny, stage), Plan())["optimizer"]
    mesh = ParallelConfig(dp=8)
    eight = trace(workload(tiny, stage, parallel=mesh), Plan(parallel=mesh))["optimizer"]
    assert eight == pytest.approx(one / 8, rel=0.05)


def test_the_micro_batch_shrinks_until_it_fits_and_no_further(tiny):
    work = workload(tiny)
    roomy = choose_plan("sft", work, Plan(), 2**40)
    tight = choose_plan("sft", work, Plan(), roomy.peak - 1)
    assert (roomy.plan.micro_batch_tokens, tight.plan.micro_batch_tokens) == (1200, 600)
    assert tight.peak < roomy.peak


def test_a_run_that_cannot_fit_is_refused_with_remedies(tiny):
    with pytest.raises(UserError, match=r"(?s)sft can't fit.*too little.*sft.parallel.dp"):
        choose_plan("sft", workload(tiny), Plan(), 10**6)
