"""Has the model make its samples, from the same inputs and the same seed each time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from megatrain.contracts import Task
from megatrain.data.samples import seed_generators
from megatrain.distributed.ranks import is_shared
from megatrain.engine.contract import StepResult
from megatrain.errors import InputError
from megatrain.monitor.media import Sample, check_sample, show_sample, write_sample
from megatrain.monitor.run_logger import RunLogger
from megatrain.training.context import Context
from megatrain.training.trainer import Callback, Interval, Trainer
from megatrain.utils.seeds import derive_seed

Sampler = Callable[[nn.Module, Context], Mapping[str, Sample]]

_NEW_TOKENS = 100


@dataclass
class Sampling(Callback):
    """Draws samples at an interval. If that fails, the run stops and saves, and then raises the error."""

    samplers: Sequence[Sampler]
    context: Context
    interval: Interval
    seed: int
    run: Path | None
    logger: RunLogger

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if self.interval.ends_at(trainer):
            try:
                with trainer.timers("evaluation", on_host=True):
                    samples = self._draw(trainer)
                    if trainer.ranks.is_first:
                        self._keep(samples, trainer.progress.iteration)
            except Exception as error:
                if not is_shared(error):
                    raise
                trainer.fail("sampling failed", error)

    def _draw(self, trainer: Trainer) -> dict[str, Sample]:
        samples: dict[str, Sample] = {}
        with trainer.engine.evaluating(), trainer.ranks.around_users_code():
            for sampler in self.samplers:
                seed_generators(derive_seed(self.seed, "samples"), trainer.ranks.device)
                returned: Any = sampler(trainer.model, self.context)
                if not isinstance(returned, Mapping | None):
                    raise InputError(
                        f"the samples are a {type(returned).__name__}; return a dictionary of them by name"
                    )
                samples |= {str(name): sample for name, sample in (returned or {}).items()}
            for name, sample in samples.items():
                check_sample(name, sample)
        return samples

    def _keep(self, samples: Mapping[str, Sample], iteration: int) -> None:
        logger = self.logger
        for name, sample in samples.items():
            if self.run:
                with logger.writing(str(self.run / "samples")):
                    write_sample(self.run / "samples", name, iteration, sample)
            elif isinstance(sample, str):
                logger.say(f"  sample {name}: {sample!r}")
            if logger.summaries:
                with logger.writing("TensorBoard's files"):
                    show_sample(logger.summaries, name, iteration, sample)


def own_sampler(task: Task) -> Sampler | None:
    """Return the task's `samples`, if it has one of its own."""
    if not callable(task.samples):
        raise InputError(f"{type(task).__name__}.samples must be a method that makes samples; rename that attribute")
    return None if getattr(task.samples, "__func__", None) is Task.samples else task.samples


def continuing(prompts: Sequence[str]) -> Sampler:
    def sampler(model: nn.Module, context: Context) -> dict[str, Sample]:
        texts = [prompt + context.generate(prompt, _NEW_TOKENS, temperature=0.8) for prompt in prompts]
        return {f"prompt{number}": text for number, text in enumerate(texts)}

    return sampler
