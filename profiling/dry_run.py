"""Runs a stage on meta tensors along the path that CUDA takes, and notes what each operation would ask of a card.

Nothing is measured. docs/costs.md states the rules by which launches, bytes and FLOPs are counted.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from antiphon._batches import collate
from antiphon._sizing import held_storages
from antiphon.kernels import PageLayout, paged_attention
from antiphon.kernels._triton import use_triton
from antiphon.model_defs.memory import Memory, PagedKV
from antiphon.model_defs.stage import Stage
from antiphon.profiling.counting import READS

ATTENTION_LAUNCHES = 3  # FlashAttention 3 at its most: it schedules, attends, and combines the splits

_ROWS = 2
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "transpose_"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "argmax", "argmin", "any", "all", "linalg_vector_norm", "cumsum", "topk"}
_LAUNCHES = dict.fromkeys(_NO_LAUNCH, 0) | dict.fromkeys(_REDUCTIONS, 2) | {"constant_pad_nd": 2, "scatter": 2}
_LAUNCHES |= {"convolution": 4, "_fft_r2c": 4, "sort": 4, "masked_fill": 2}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "mv"}
_LOOKUPS = {"index", "index_select", "embedding", "gather"}
_STORES = {"index_put_", "index_copy_", "index_fill_"}
# How often a Triton kernel passes over the weights and slot state that it is given, where that is not once.
_PASSES = {"_scan": 2, "_remember": 0, "_sum_codes": 0, "_choose_code": 0, "_score_codes": 0}


@dataclass
class Operation:
    """Bytes are of weights, slot state and pages. Activations are taken to stay in the card's cache."""

    name: str
    launches: int = 1
    shared_bytes: float = 0  # for any batch
    row_bytes: float = 0
    row_flops: float = 0
    arithmetic: str = "float32"  # a key of `Card.flops`
    cache: PagedKV | None = None  # with one, a row's bytes and FLOPs are for each key that it sees
    window: int = 0


@dataclass
class Step:
    """One batch of a stage, with the runner's upload and download."""

    operations: list[Operation] = field(default_factory=list)
    syncs: int = 1  # the runner waits for its download
    appended: dict[PagedKV, int] = field(default_factory=dict)  # tokens, by each row

    @property
    def launches(self) -> int:
        return sum(operation.launches for operation in self.operations)


class DryRun:
    """`owner` holds a model's weights, and `memory` its pages. While it runs, no other thread may use a kernel."""

    def __init__(self, owner: object, memory: Memory) -> None:
        self._held = held_storages(owner)
        self._slots = {id(state.values.untyped_storage()): len(state.values) for state in memory.states}
        self._caches = {id(cache.pages.untyped_storage()): cache for cache in memory.caches}
        self._step = Step()

    def __call__(self, stage: Stage, example: tuple[Any, ...]) -> Step:
        columns = [torch.from_numpy(c).to("meta") for c in collate(stage, [1] * _ROWS, [example] * _ROWS)]
        lengths: dict[str, Any] = {"counts": (len(example[0]),) * _ROWS} if stage.packed else {}
        step = self._step = Step([Operation("upload")])
        with torch.no_grad(), self._cuda_path(), _Reads(step), _Operators(self._operator):
            outputs = stage.forward(*columns, **lengths)
        step.operations += [Operation("pack", len(tree_leaves(outputs))), Operation("download")]
        return step

    @contextmanager
    def _cuda_path(self) -> Iterator[None]:
        with ExitStack() as patches:
            for module in [module for name, module in sys.modules.items() if name.startswith("antiphon.")]:
                for name, value in list(vars(module).items()):
                    if module.__name__ != __name__ and (substitute := self._substitute(value)):
                        patches.enter_context(mock.patch.object(module, name, substitute))
            yield

    def _substitute(self, value: object) -> object:
        if value is use_triton:
            return lambda _: True
        if value is paged_attention:
            return self._attention
        while "fn" in getattr(value, "__dict__", ()):  # under Triton's wrappers, if it is installed
            value = vars(value)["fn"]
        if inspect.isfunction(value) and any(name.endswith("_ptr") for name in value.__annotations__):
            return _Kernel(value, self._kernel)
        return None

    def _attention(self, q: Tensor, keys: Tensor, _: Tensor, layout: PageLayout, window: int = 0, **__: bool) -> Tensor:
        cache, operation = self._caches.get(id(keys.untyped_storage())), Operation("attention", ATTENTION_LAUNCHES)
        if cache:
            operation.cache, operation.window, operation.arithmetic = cache, window, _arithmetic(q)
            operation.row_bytes, operation.row_flops = 2 * keys[0, 0].nbytes, 4 * q.numel() / _ROWS
            self._step.appended[cache] = layout.queries[0]
        self._step.operations.append(operation)
        return q.new_empty(q.shape)

    def _kernel(self, name: str, given: Mapping[str, Any]) -> None:
        operation = self._touching(name, [*given.values()] * _PASSES.get(name, 1))
        if name == "_convolve":
            flops, operation.arithmetic = 2 * given["total"] * given["weight_ptr"].numel(), "tf32x3"
        elif name == "_attend":
            flops, operation.arithmetic = 4 * given["out_ptr"].numel() * (given["CELLS"] + given["frames"]), "tf32x3"
        elif name == "_score_codes":
            book = given["vectors_ptr"][0]
            flops, operation.shared_bytes = 2 * given["rows"] * book.numel(), book.nbytes
        else:
            flops = 0
        operation.row_flops = flops / _ROWS
        self._step.operations.append(operation)

    def _operator(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if name in ("_to_copy", "copy_") and result.is_meta and tensors[-1].is_cpu:
            self._step.syncs += 1  # an upload from pageable memory
        if name in _LOOKUPS | _STORES:
            moved = result if name in _LOOKUPS else tensors[-1]
            operation = Operation(name, row_bytes=moved.nbytes / _ROWS * (id(args[0].untyped_storage()) in self._held))
        else:
            operation = self._touching(name, tensors)
        operation.launches = _launches(name, args)
        if name in _PRODUCTS or name == "convolution":
            depth = args[1][0].numel() if name == "convolution" else tensors[-2].shape[-1]
            operation.row_flops, operation.arithmetic = 2 * result.numel() * depth / _ROWS, _arithmetic(result)
        if operation.launches:
            self._step.operations.append(operation)

    def _touching(self, name: str, arguments: list[Any]) -> Operation:
        operation = Operation(name)
        for tensor in arguments:
            if not isinstance(tensor, Tensor) or (storage := id(tensor.untyped_storage())) in self._caches:
                continue
            if storage in self._slots:
                operation.row_bytes += tensor.nbytes / self._slots[storage]
            elif storage in self._held:
                operation.shared_bytes += min(tensor.nbytes, self._held[storage].nbytes())
        return operation


def _launches(name: str, args: tuple[Any, ...]) -> int:
    """Of one of torch's operators on CUDA. Where that depends on more than shapes, the larger number."""
    if name in ("cat", "stack") and not all(x.is_contiguous() and x.dtype == args[0][0].dtype for x in args[0]):
        return len(args[0])  # a copy for each
    if name in ("index", "index_put_"):
        indices = torch.broadcast_tensors(*(index for index in args[1] if index is not None))
        if len({index.stride() for index in indices}) > 1:  # it gives them one layout first
            return 1 + sum(not index.is_contiguous() for index in indices)
    if name in _PRODUCTS:
        strided = sum(matrix.dim() > 1 and 1 not in matrix.stride()[-2:] for matrix in args[-2:])
        return 1 + strided + (name == "addmm" and args[0].dim() > 1)  # only a bias is added in the product itself
    if name == "native_layer_norm":
        return 1 + (not args[0].is_contiguous())
    return _LAUNCHES.get(name, 1)


def _arithmetic(tensor: Tensor) -> str:
    return "bfloat16" if tensor.element_size() == 2 else "float32"


class _Kernel:
    def __init__(self, function: Callable[..., Any], note: Callable[[str, Mapping[str, Any]], None]) -> None:
        self._function, self._note = function, note

    def __getitem__(self, grid: object) -> Callable[..., None]:
        name, parameters = self._function.__name__, inspect.signature(self._function).parameters
        return lambda *args, **named: self._note(name, dict(zip(parameters, args, strict=False)) | named)


class _Operators(TorchDispatchMode):
    def __init__(self, note: Callable[[str, tuple[Any, ...], Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(result)):
            self._note(func.overloadpacket.__name__, args, result)
        return result


class _Reads(TorchFunctionMode):
    """A meta tensor has no values, so a read is given zeros. An operator whose shape depends on them raises."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in READS and isinstance(args[0], Tensor) and args[0].is_meta:
            self._step.syncs += 1
            args = (torch.zeros(args[0].shape, dtype=args[0].dtype), *args[1:])
        result = func(*args, **(kwargs or {}))
        self._step.syncs += func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and result.is_meta
        return result
