"""Builds any model without holding its weights, and makes each one again when it is asked for.

The builder runs as it is, on real tensors, so it draws the numbers that it always did and its buffers are right. The
calls that make a large tensor are recorded with the generator's state, and the tensor's pages are then given back to
the system. They are filled again before any call that reads them. After a call that is not listed here, they stay.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from megatrain.utils.torch_private import tree_leaves, tree_map, tree_map_only

_LARGE = 2**18  # bytes
_MOST_FILLED = 6  # storages, which is what `trunc_normal_` works with at once

# torch's functions by name: those that read no values, that change no argument, and that set or change their first.
_BLIND = {
    *("__get__", "__set__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "stride", "element_size"),
    *("is_floating_point", "is_complex", "is_contiguous", "detach", "requires_grad_", "register_hook", "view", "t"),
    *("_has_compatible_shallow_copy_type", "new_empty", "new_zeros"),
}
_PURE = {
    *("empty", "zeros", "ones", "full", "rand", "randn", "normal", "zeros_like", "ones_like", "rand_like"),
    *("randn_like", "empty_like", "clone", "to", "cpu", "float", "half", "bfloat16", "contiguous", "reshape"),
    *("__getitem__", "add", "sub", "mul", "__rmul__", "div", "lt", "gt", "__or__", "any", "where"),
}
_SETTING = {"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_"}
_CHANGING = {*_SETTING, "add_", "sub_", "mul_", "div_", "clamp_", "erfinv_", "copy_", "__setitem__"}


@dataclass(frozen=True)
class _View:
    """A tensor over the recorded storage of this number."""

    number: int
    nbytes: int
    dtype: torch.dtype
    layout: tuple[Any, ...]  # its offset, shape and strides

    def among(self, storages: dict[int, UntypedStorage]) -> Tensor:
        if self.number not in storages:
            storages[self.number] = UntypedStorage(self.nbytes)
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storages[self.number], *self.layout)


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    arguments: Any  # positional and by keyword, with a `_View` for each large tensor
    generator_state: Tensor
    default_dtype: torch.dtype
    written: int
    read: frozenset[int]

    def repeat(self, storages: dict[int, UntypedStorage]) -> None:
        positional, keywords = tree_map_only(_View, lambda view: view.among(storages), _copied(self.arguments))
        with _drawing_from(self.generator_state, self.default_dtype):
            result = self.function(*positional, **keywords)
        if self.function.__name__ in _PURE:
            storages[self.written] = result.untyped_storage()


class DeferredWeights(TorchFunctionMode):
    """Records how a model's large tensors are made, and releases their memory.

    Enter it around the code that builds the model or may read it, and then call `settle`.
    With `skips_draws`, a large tensor is drawn from a seed of its own, and only if it is read. That gives other
    numbers than the builder would by itself, and saves the time where nearly all weights are going to be loaded.
    """

    def __init__(self, skips_draws: bool = False) -> None:
        super().__init__()
        self._skips_draws = skips_draws
        self._calls: list[_Call] = []
        self._unused_numbers = count()
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._filled: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()  # from the least lately used
        self.parameters: dict[Tensor, _View] = {}  # those of the settled model that hold no values

    def settle(self, model: nn.Module) -> None:
        """Fill every tensor that is not one of the model's parameters, such as its buffers."""
        attributes = tree_leaves([list(vars(module).values()) for module in model.modules()])
        others = [each for each in attributes if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
        shared = {each.untyped_storage() for each in others if self._is_recorded(each)}  # a detached weight, say
        recorded = filter(self._is_recorded, model.parameters())
        self.parameters = {each: self._view_of(each) for each in recorded if each.untyped_storage() not in shared}
        storages = {parameter.untyped_storage() for parameter in self.parameters}
        for storage in storages:
            self._release(storage)
        self._fill(set(self._numbers) - storages)
        self._numbers.clear()

    def values_of(self, tensor: Tensor) -> Tensor:
        """Return the values that the builder gave to a tensor of the settled model."""
        if (view := self.parameters.get(tensor)) is None:
            return tensor.detach()
        return view.among({view.number: self._made(view.number)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs := kwargs or {})
        name = getattr(func, "__name__", "")
        if name in _BLIND:
            return func(*args, **kwargs)
        read = (args[1:], kwargs) if name == "new_tensor" else arguments  # which takes only the type from its first
        tensors = [leaf for leaf in tree_leaves(read) if isinstance(leaf, Tensor)]
        storages = [tensor.untyped_storage() for tensor in tensors if self._is_recorded(tensor)]
        can_repeat = all(self._is_recorded(each) or _is_small(each) for each in tensors)
        can_repeat &= kwargs.get("out") is None and not kwargs.get("pin_memory")
        if can_repeat and name in _CHANGING and self._is_recorded(tensors[0]):
            return self._change(func, arguments, tensors[0], storages)
        if can_repeat and name in _PURE:
            return self._make(func, arguments, storages)
        self._fill(storages)
        for storage in set(storages):
            del self._numbers[storage], self._filled[storage]
        return func(*args, **kwargs)

    def _change(self, function: Any, arguments: Any, target: Tensor, storages: list[UntypedStorage]) -> Any:
        own = storages[0]
        sets_all = function.__name__ in _SETTING and target.is_contiguous() and target.nbytes == own.nbytes()
        if sets_all and self._skips_draws:
            state = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu"))).get_state()
            self._record(function, self._frozen(arguments), state, own, storages[1:])
            self._release(own)
            return target
        read = storages[1:] if sets_all else storages
        self._fill(read)
        self._record(function, self._frozen(arguments), torch.get_rng_state(), own, read)
        result = function(*arguments[0], **arguments[1])
        self._keep_latest([own])
        return result

    def _make(self, function: Any, arguments: Any, read: list[UntypedStorage]) -> Any:
        self._fill(read)
        frozen, state = self._frozen(arguments), torch.get_rng_state()
        result = function(*arguments[0], **arguments[1])
        made = []
        if isinstance(result, Tensor) and _is_plain(result) and not _is_small(result) and not self._is_recorded(result):
            made = [result.untyped_storage()]
            self._numbers[made[0]] = next(self._unused_numbers)
            self._record(function, frozen, state, made[0], read)
        self._keep_latest(made)
        return result

    def _record(
        self, function: Any, frozen: Any, state: Tensor, written: UntypedStorage, read: list[UntypedStorage]
    ) -> None:
        numbers = frozenset(self._numbers[storage] for storage in read)
        self._calls.append(_Call(function, frozen, state, torch.get_default_dtype(), self._numbers[written], numbers))

    def _made(self, number: int) -> UntypedStorage:
        """Repeat the calls that a storage's values depend on. Other storages are kept only while they are needed."""
        needed = {number}
        calls = []
        for call in reversed(self._calls):
            if call.written in needed:
                calls.append((call, needed))
                needed = (needed - {call.written}) | call.read
            if not needed:
                break
        storages: dict[int, UntypedStorage] = {}
        for call, needed_afterwards in reversed(calls):
            call.repeat(storages)
            storages = {key: storage for key, storage in storages.items() if key in needed_afterwards}
        return storages[number]

    def _fill(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            if not self._filled.pop(storage, False):
                made = self._made(self._numbers[storage])
                ctypes.memmove(storage.data_ptr(), made.data_ptr(), storage.nbytes())
            self._filled[storage] = True

    def _keep_latest(self, written: list[UntypedStorage]) -> None:
        for storage in written:
            self._filled.pop(storage, False)
            self._filled[storage] = True
        for storage in list(self._filled)[:-_MOST_FILLED]:
            self._release(storage)

    def _release(self, storage: UntypedStorage) -> None:
        """Give back a storage's pages. It keeps its address, so its tensors stay valid."""
        self._filled.pop(storage, False)
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        length = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(storage.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)

    def _is_recorded(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) and tensor.untyped_storage() in self._numbers

    def _view_of(self, tensor: Tensor) -> _View:
        storage = tensor.untyped_storage()
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return _View(self._numbers[storage], storage.nbytes(), tensor.dtype, layout)

    def _frozen(self, arguments: Any) -> Any:
        return _copied(tree_map_only(Tensor, lambda x: self._view_of(x) if self._is_recorded(x) else x, arguments))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


def _is_small(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.untyped_storage().nbytes() < _LARGE


def _copied(arguments: Any) -> Any:
    """Copy the small tensors and the generators, which may change."""

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        return value.detach().clone() if isinstance(value, Tensor) else value

    return tree_map(copy, arguments)


@contextmanager
def _drawing_from(state: Tensor, default_dtype: torch.dtype) -> Iterator[None]:
    usual_dtype = torch.get_default_dtype()
    with torch.random.fork_rng([]), torch.no_grad():
        torch.set_rng_state(state)
        torch.set_default_dtype(default_dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(usual_dtype)
