"""Every optimizer, by the name that `--optimizer` takes and that checkpoints store."""

from megatrain.optim.kind import Optimizer
from megatrain.optim.muon import config as muon

OPTIMIZERS: dict[str, Optimizer] = {
    "adam": Optimizer(settings=None, rule=None, moments=2),
    "muon": muon.OPTIMIZER,
}
