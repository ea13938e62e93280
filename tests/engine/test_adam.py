import pytest
import torch

from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed.operators import fastest_adam
from megatrain.optim.adam import torchs_adam
from tests.helpers import settings_of

CPU = torch.device("cpu")
KINDS = {
    "torch": lambda settings: torchs_adam(settings, CPU),
    "fused": lambda settings: fastest_adam(settings, False, Ranks(), print),
    "offloaded": lambda settings: fastest_adam(settings, True, Ranks(), print),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about the CPU's kernels")
@pytest.mark.parametrize("kind", KINDS)
def test_a_weights_step_does_not_depend_on_its_place_in_the_master(kind):
    weights, *gradients = torch.randn(21, 79, generator=torch.Generator().manual_seed(0))

    def stepped(before):
        adam, master = KINDS[kind](settings_of().optimizer), torch.cat([torch.ones(before), weights])
        for steps_taken, gradient in enumerate(gradients):
            master.grad = torch.cat([torch.ones(before), gradient])
            adam.step([{"params": [master], "weight_decay": 0.1}], 0.01, steps_taken)
        return master[before:]

    assert torch.equal(stepped(0), stepped(49))
    assert not torch.equal(stepped(0), weights)
