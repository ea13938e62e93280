"""How long a collective may wait, in every process group: ours, DeepSpeed's and the user's."""

from datetime import timedelta

from megatrain.utils import torch_private

DEFAULT_MINUTES = 30
_FOR_THE_WATCHDOG = timedelta(minutes=5)  # which names the late rank, as torch does not
_NEVER = timedelta(days=30)


def limit_waiting(minutes: float | None) -> None:
    """Apply `--distributed-timeout-minutes` to the groups that exist, and to those that are made from now on."""
    minutes = DEFAULT_MINUTES if minutes is None else minutes
    timeout = timedelta(minutes=minutes) + _FOR_THE_WATCHDOG if minutes else _NEVER
    torch_private.set_default_timeout(timeout)
    for group in torch_private.process_groups():
        if group.size() > 1:
            group.set_timeout(timeout)
