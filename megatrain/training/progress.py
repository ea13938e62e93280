"""How far a run has come."""

from dataclasses import dataclass

from megatrain.engine.contract import StepResult


@dataclass
class Progress:
    """A skipped iteration uses up its number and its data."""

    iteration: int = 0
    skipped_iterations: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0

    def advance(self, result: StepResult, consumed_samples: int, tokens_per_sample: int) -> None:
        self.iteration += 1
        self.skipped_iterations += result.skipped
        self.consumed_samples, self.consumed_tokens = consumed_samples, consumed_samples * tokens_per_sample
