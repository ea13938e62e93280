"""Finds the host's waits in one iteration of a run."""

from contextlib import ExitStack
from unittest.mock import patch

import megatrain
from megatrain.training.trainer import Trainer
from tests.cuda.counting import recording_waits
from tests.helpers import TINY, layout

WATCHED = 3  # the first iterations compile, and ZeRO-3 learns the order of the layers in them
RUN = TINY | {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "ffn_hidden_size": 48,
    "seq_length": 16,
    "initial_loss_scale": 1024,
    "train_iters": WATCHED + 1,
    "log_interval": WATCHED + 1,  # reading the timers is a wait
    "eval_iters": 0,
}
_A_PASS = {"_forward", "_backward"}  # the methods of `Stepper`


def waits_of(run, *arguments, **keywords):
    """Call `run`, and return where its host waits from the start of one iteration to that of the next.

    It is no callback, since the ranks meet after each hook of one.
    """
    notify, found = Trainer.notify, []

    def notify_and_record(trainer, hook, *more):
        if hook == "on_iteration_begin":
            recording.close()
            if trainer.progress.iteration + 1 == WATCHED:
                found.append(recording.enter_context(recording_waits()))
        notify(trainer, hook, *more)

    with ExitStack() as recording, patch.object(Trainer, "notify", notify_and_record):
        run(*arguments, **keywords)
    (waits,) = found
    return waits


def pretraining_waits(corpus, config="zero0", **keywords):
    return waits_of(megatrain.pretrain, data_path=corpus, deepspeed_config=layout(config), **RUN | keywords)


def within_passes(waits):
    """Return those of a forward or a backward pass. The thread that runs the latter has no caller in Python."""
    return [wait for wait in waits if not wait.is_on_main_thread or _A_PASS & {call.name for call in wait.calls}]
