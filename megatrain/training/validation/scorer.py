"""The user's own scores: `--end-of-epoch-callback`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from megatrain.errors import InputError
from megatrain.training.context import Context

ScoreFunction = Callable[..., Mapping[str, Any] | None]


class Scorer:
    """Calls the user's function with the arguments that it takes. One that can't be called is refused at once."""

    def __init__(self, function: ScoreFunction) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", "")
        try:
            signature = inspect.signature(function)
            self._keywords = {"summary_writer", "context"} & signature.parameters.keys()
            if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
                self._keywords.add("summary_writer")
            signature.bind("model", "epoch", **dict.fromkeys(self._keywords))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"the end-of-epoch callback can't be called ({error}); define it as "
                "f(model, epoch, summary_writer=None, context=None)"
            ) from None

    def scores(self, model: nn.Module, epoch: int | None, summary_writer: Any, context: Context) -> dict[str, float]:
        """Call the function, and return its scores on the first rank. It may withhold them."""
        offered = {"summary_writer": summary_writer, "context": context}
        returned = self._function(model, epoch, **{name: offered[name] for name in self._keywords})
        if returned is None or context.rank:
            return {}
        try:
            return {str(name): float(value) for name, value in returned.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise InputError(
                f"the end-of-epoch callback returned {returned!r:.200}; return None, or numbers by name, "
                'such as {"accuracy": 0.9}'
            ) from None
