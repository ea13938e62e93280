"""Every optimizer, by the name that `--optimizer` takes and that checkpoints store."""

from megatrain.optim.contract import Optimizer
from megatrain.optim.muon import config as muon

OPTIMIZERS: dict[str, Optimizer] = {
    "adam": Optimizer(settings=None, build=lambda inputs: inputs.adam, moments=2),
    "muon": muon.OPTIMIZER,
}
