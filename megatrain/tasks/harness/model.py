"""Answers the harness's three kinds of request with a run's model, under any layout."""

from collections import defaultdict
from functools import partial
from itertools import islice
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from megatrain.contracts import Evaluator
from megatrain.data.tables.framing import Frame
from megatrain.errors import InputError
from megatrain.models.generation import Completion, Sampler
from megatrain.tasks.choosing import collate_fillers, filler_scores
from megatrain.tasks.harness.generation import Decoding
from megatrain.tasks.writing import complete_all

_SCORED_AT_ONCE = 2048  # tokens, for each of which all the logits exist
_NEW_TOKENS = 256  # unless a task says
_LOOKED_BACK = 32  # tokens, for a text that ends generation


class HarnessModel(TemplateLM):
    """Answers the harness's requests. With no `context`, it only tokenises them, and makes up the answers."""

    def __init__(self, context: Evaluator | None, frame: Frame, batch_size: int, generation: dict[str, Any]) -> None:
        super().__init__()
        self._context = context
        self._tokenizer = frame.tokenizer
        self._frame = frame
        self._batch_size = batch_size
        self._generation = generation
        self.requests = self.cut_requests = 0

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eod or 0

    @property
    def prefix_token_id(self) -> int:
        start = getattr(self._tokenizer, "details", {}).get("bos_token")
        return int(self._tokenizer.encode(start)[0]) if start else self.eot_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        ids = self._tokenizer.encode(string).tolist()
        return ids if add_special_tokens is False else self._tokenizer.opened(ids)

    def _loglikelihood_tokens(self, requests: list[Any], **unused: Any) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability after its context, and whether it is the likeliest."""
        pairs = [(before, after) for _, before, after in requests]
        if any(len(after) > self._frame.length for _, after in pairs):
            raise InputError(
                f"an answer is longer than the model's context of {self._frame.length}; choose another task"
            )
        self._count([len(before) + len(after) - 1 for before, after in pairs], self._frame.length)
        if self._context is None or not pairs:
            return [(-1.0, False)] * len(pairs)
        order = sorted(range(len(pairs)), key=lambda number: (-sum(map(len, pairs[number])), pairs[number][0]))
        examples = [{"sequences": [self._sequence(*pairs[number])], "label": 0} for number in order]
        size = max(1, min(self._batch_size, _SCORED_AT_ONCE // max(1, *(len(after) for _, after in pairs))))
        batched = self._context.batched_by(partial(collate_fillers, most=1, packing="padded"), size)
        scores, are_likeliest = (column[:, 0].tolist() for column in batched.predict(examples, filler_scores))
        answers = dict(zip(order, zip(scores, are_likeliest, strict=True), strict=True))
        return [answers[number] for number in range(len(pairs))]

    def loglikelihood_rolling(self, requests: list[Any], **unused: Any) -> list[float]:
        texts = (self.tok_encode(each.args[0]) for each in requests)
        windows = [list(get_rolling_token_windows(ids, self.prefix_token_id, self._frame.length, 1)) for ids in texts]
        asked = [(None, *make_disjoint_window(one)) for own in windows for one in own]
        answers = iter(self._loglikelihood_tokens(asked))
        return [sum(score for score, _ in islice(answers, len(own))) for own in windows]

    def generate_until(self, requests: list[Any], **unused: Any) -> list[str]:
        alike = defaultdict(list)
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        written: dict[int, str] = {}
        for numbers in alike.values():
            options = normalize_gen_kwargs(requests[numbers[0]].args[1], _NEW_TOKENS)
            prompts = {number: requests[number].args[0] for number in numbers}
            written |= zip(numbers, self._generate(prompts, options), strict=True)
        return [written[number] for number in range(len(requests))]

    def _sequence(self, before: list[int], after: list[int]) -> Any:
        return self._frame.filler(before[len(after) - self._frame.length - 1 :], after)

    def _count(self, lengths: list[int], room: int) -> None:
        self.requests += len(lengths)
        self.cut_requests += sum(length > room for length in lengths)

    def _generate(self, prompts: dict[int, str], options: dict[str, Any]) -> list[str]:
        """Write what the harness's Hugging Face model would. Each prompt's number is its seed."""
        tokenizer, length = self._tokenizer, self._frame.length
        end = None if tokenizer.eod is None else tokenizer.spelling(tokenizer.eod)
        endings = [ending for ending in handle_stop_sequences(options.pop("until", None), end) if ending]
        most = options.pop("max_gen_toks")
        most = most if most < length else length // 2
        decoding = Decoding(options, self._generation, tokenizer.stops)
        encoded = {seed: self.tok_encode(text) or [self.prefix_token_id] for seed, text in prompts.items()}
        self._count(list(map(len, encoded.values())), length - most)
        if self._context is None:
            return [""] * len(encoded)

        def has_ended(new: list[int]) -> bool:
            latest = tokenizer.spelt_out(new[-_LOOKED_BACK:])
            return any(ending in latest for ending in endings)

        seeded = [(ids[most - length :], seed) for seed, ids in encoded.items()]
        most = min(decoding.most or most, length - max(len(ids) for ids, _ in seeded))
        sampler, on_any_rank = Sampler(decoding.temperature), self._context.on_any_rank
        completion = Completion(
            most, decoding.stops, tokenizer.vocab_size, on_any_rank, sampler, has_ended, decoding.steering
        )
        rows = complete_all(seeded, completion, self._context)
        return [postprocess_generated_text(tokenizer.decode_text(row), endings, None) for row in rows]
