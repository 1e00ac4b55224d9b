"""What a step does for a mixture of experts: auxiliary losses, bias balancing, load metrics."""

import torch

from trainworks.config.tuning import RouterConfig
from trainworks.model.decoder import Decoder
from trainworks.model.moe import Moe
from trainworks.parallel.world import World
from trainworks.train.metrics import Metrics


class Routing:
    """For a dense model it does nothing."""

    def __init__(self, model: Decoder, config: RouterConfig, world: World) -> None:
        self.spec, self.config, self.world = model.spec, config, world
        self.layers = [module for module in model.modules() if isinstance(module, Moe)]
        self.sparse = [i for i in range(self.spec.layers) if self.spec.layer(i).sparse]
        # An adapter must fit the model that it started from.
        self.bias_rate = 0.0 if model.lora.rank else config.bias_rate

    def begin(self, tokens: float) -> None:
        """Make each loss a mean over the layers and over the step's `tokens`, on all ranks."""
        for moe in self.layers:
            count = max(tokens, 1) * len(self.sparse) * self.spec.loops
            moe.loss_weights = (self.config.balance / count, self.config.z_loss / count)

    @torch.no_grad()
    def finish(self) -> Metrics:
        """Move each bias toward an even load, and report on the step. Every rank must call this."""
        if self.spec.moe is None or not self.sparse:
            return {}
        tallies = torch.zeros(self.spec.layers, 2 + self.spec.moe.experts, dtype=torch.float64)
        for moe in self.layers:
            if moe.tally is not None:
                tallies[moe.index], moe.tally = moe.tally.cpu(), None
        summed = self.world.sum(tallies.flatten().tolist())
        tallies = torch.tensor(summed, dtype=torch.float64).view_as(tallies)
        counts = tallies[:, 2:]
        for moe in self.layers:
            if moe.router.bias is not None and self.bias_rate:
                short = counts[moe.index].mean() - counts[moe.index]
                moe.router.bias += self.bias_rate * short.sign().to(moe.router.bias)
        counts = counts[counts.sum(1) > 0]
        if not len(counts):  # nothing before a router trains, so none had a backward pass
            return {}
        balance, z_loss = (tallies[:, :2].sum(0) * self.spec.moe.top_k / counts.sum()).tolist()
        loads = counts / counts.mean(1, keepdim=True)
        return {
            "router_balance": balance,
            "router_z": z_loss,
            "expert_load_max": loads.max().item(),
            "expert_load_min": loads.min().item(),
            "idle_experts": (counts == 0).double().mean().item(),
        }
