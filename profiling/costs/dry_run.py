"""Runs a stage on meta tensors along the path that CUDA takes, and notes what each operation would ask of a card.

Nothing is measured. docs/reference/costs.md states the rules by which launches, bytes and FLOPs are counted.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from antiphon.engine.batches import Inputs
from antiphon.engine.runner import arguments
from antiphon.engine.sizing import held_storages
from antiphon.kernels import PageLayout, Pages
from antiphon.kernels.support.checking import as_tuple
from antiphon.kernels.support.overrides import Recorder, overriding, recorder
from antiphon.kernels.support.triton_api import cdiv
from antiphon.model_defs.base.memory import Memory, Packing, PagedKV
from antiphon.model_defs.base.stage import Stage
from antiphon.profiling.costs.counting import READS
from antiphon.scheduler.pages import PAGE_TOKENS

FLASH_LAUNCHES = 3  # FlashAttention 3 at its most: it schedules, attends, and combines the splits
TRITON_LAUNCHES = 2  # vLLM's other kernel, which alone reads pages with scales, has no schedule

# The grids of libraries' kernels, which we cannot see.
_PROGRAM_VALUES = 512  # of an operator that is not a product
_TILE = 64  # the side of a product's tile of outputs
_SPLIT_DEPTH = 256  # cuBLAS splits a deep product with few tiles between programs

_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "transpose_"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "argmax", "argmin", "any", "all", "linalg_vector_norm", "cumsum", "topk"}
_LAUNCHES = dict.fromkeys(_NO_LAUNCH, 0) | dict.fromkeys(_REDUCTIONS, 2) | {"constant_pad_nd": 2, "scatter": 2}
_LAUNCHES |= {"convolution": 4, "_fft_r2c": 4, "sort": 4, "masked_fill": 2}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "mv", "_scaled_mm"}
_LOOKUPS = {"index", "index_select", "embedding", "gather"}
_STORES = {"index_put_", "index_copy_", "index_fill_"}
# How often a Triton kernel passes over the weights and slot state that it is given, where that is not once.
_PASSES = {"_scan": 2, "_remember": 0, "_sum_codes": 0, "_choose_code": 0, "_score_codes": 0}


@dataclass
class Operation:
    """The cost of one operation on a batch.

    With a `cache`, state bytes and FLOPs are per key that the mean row sees.
    """

    name: str
    launches: int = 1
    weight_bytes: float = 0
    state_bytes: float = 0  # of slots and pages
    activation_bytes: float = 0  # read and written
    flops: float = 0
    arithmetic: str = "float32"  # a key of `Card.flops`
    programs: int = 1  # in its grid
    cache: PagedKV | None = None
    window: int = 0


@dataclass
class Step:
    """One batch of a stage, with the runner's upload and download."""

    rows: int  # with any padding
    operations: list[Operation] = field(default_factory=list)
    syncs: int = 1  # the runner waits for its download
    appended: dict[PagedKV, int] = field(default_factory=dict)  # tokens, by each row
    outputs: tuple[Tensor, ...] = ()

    @property
    def launches(self) -> int:
        return sum(operation.launches for operation in self.operations)


class DryRun(Recorder):
    """Counts the operations of a stage's batch. `owner` holds the model's weights, and `memory` its pages."""

    def __init__(self, owner: object, memory: Memory) -> None:
        self._held = held_storages(owner)
        self._slots = {id(state.values.untyped_storage()): len(state.values) for state in memory.states}
        self._caches = {id(cache.pages.untyped_storage()): cache for cache in memory.caches}
        self._step = Step(0)
        self._operators = _Operators(self._operator)

    def __call__(self, stage: Stage, inputs: Inputs) -> Step:
        """Counts a batch of these calls, padded as for its graph if the stage has one."""
        columns, lengths = arguments(stage, [1] * len(inputs), inputs, stage.graphed)
        columns = [column.to("meta") for column in columns]
        if stage.packed and stage.graphed:
            lengths = {"counts": Packing(columns.pop(), len(columns[1]))}
        step = self._step = Step(len(columns[0]), [Operation("upload")])
        with torch.no_grad(), overriding(recorder, self), _Reads(step), _FusedAttention(step), self._operators:
            step.outputs = as_tuple(stage.forward(*columns, **lengths))
        step.operations += [Operation("pack", len(step.outputs)), Operation("download")]
        return step

    def attention(self, q: Tensor, pages: Pages, layout: PageLayout, window: int) -> Tensor:
        """Counts paged attention. A program attends with one KV head, for one row or for a tile of its queries."""
        cache, rows, heads = (
            self._caches.get(id(pages.keys.untyped_storage())),
            len(layout.queries),
            pages.keys.shape[2],
        )
        operation = Operation("attention", FLASH_LAUNCHES if pages.scales is None else TRITON_LAUNCHES)
        operation.activation_bytes = 2 * q.nbytes
        operation.programs = max(rows * heads, q.shape[0] * q.shape[1] // _TILE)
        if cache:
            operation.cache, operation.window, operation.arithmetic = cache, window, _arithmetic(q)
            operation.state_bytes = rows * cache.page_bytes / (PAGE_TOKENS * len(cache.layers))
            operation.flops = 4 * q.numel()
            self._step.appended[cache] = layout.queries[0]
        self._step.operations.append(operation)
        return pages.restore(q.new_empty(q.shape))

    def kernel(self, name: str, given: Mapping[str, Any], programs: int) -> None:
        operation = self._touching(name, given.values(), _PASSES.get(name, 1))
        operation.programs = programs
        if name == "_convolve":
            operation.flops = 2 * given["total"] * given["weight_ptr"].numel()
            operation.arithmetic = _arithmetic(given["weight_ptr"], "tf32x3")
        elif name == "_attend":
            operation.flops = 4 * given["out_ptr"].numel() * (given["CELLS"] + given["frames"])
            operation.arithmetic = _arithmetic(given["out_ptr"], "tf32x3")
        elif name == "_score_codes":
            book = given["vectors_ptr"][0]
            operation.flops, operation.weight_bytes = 2 * given["rows"] * book.numel(), book.nbytes
        self._step.operations.append(operation)

    def _operator(self, name: str, args: tuple[Any, ...], results: list[Tensor]) -> None:
        tensors, result = _tensors(args), results[0]
        if name in ("_to_copy", "copy_") and result.is_meta and tensors[-1].is_cpu:
            self._step.syncs += 1  # an upload from pageable memory
        if not (launches := _launches(name, args)):
            return
        if name in _LOOKUPS | _STORES:
            moved = result if name in _LOOKUPS else tensors[-1]
            held = moved.nbytes if id(args[0].untyped_storage()) in self._held else 0
            operation = Operation(name, state_bytes=held, activation_bytes=2 * moved.nbytes - held)
            values = moved.numel()
        else:
            operation, values = self._touching(name, tensors), max(each.numel() for each in (*tensors, result))
            operation.activation_bytes += self._touching(name, results).activation_bytes
        operation.launches, operation.programs = launches, cdiv(values, _PROGRAM_VALUES)
        if name in _PRODUCTS or name == "convolution":
            operand = tensors[-2] if name.startswith("addmm") else args[0]
            depth = args[1][0].numel() if name == "convolution" else operand.shape[-1]
            operation.flops, operation.arithmetic = 2 * result.numel() * depth, _arithmetic(operand)
            tiles = cdiv(result.numel() // result.shape[-1], _TILE) * cdiv(result.shape[-1], _TILE)
            operation.programs = tiles * cdiv(depth, _SPLIT_DEPTH)
        self._step.operations.append(operation)

    def _touching(self, name: str, given: Iterable[Any], passes: int = 1) -> Operation:
        operation = Operation(name)
        for tensor in given:
            if not isinstance(tensor, Tensor) or id(storage := tensor.untyped_storage()) in self._caches:
                continue
            if id(storage) in self._slots:
                operation.state_bytes += passes * self._step.rows * tensor.nbytes / self._slots[id(storage)]
            elif id(storage) in self._held:
                operation.weight_bytes += passes * min(tensor.nbytes, storage.nbytes())
            else:
                operation.activation_bytes += min(tensor.nbytes, storage.nbytes())
        return operation


def _launches(name: str, args: tuple[Any, ...]) -> int:
    """The launches of one of torch's operators on CUDA. Where that depends on more than shapes, the larger number."""
    if name in ("cat", "stack") and not all(x.is_contiguous() and x.dtype == args[0][0].dtype for x in args[0]):
        return len(args[0])  # a copy for each
    if name in ("index", "index_put_"):
        indices = torch.broadcast_tensors(*(index for index in args[1] if index is not None))
        if len({index.stride() for index in indices}) > 1:  # it gives them one layout first
            return 1 + sum(not index.is_contiguous() for index in indices)
    if name in _PRODUCTS - {"_scaled_mm"}:
        strided = sum(matrix.dim() > 1 and 1 not in matrix.stride()[-2:] for matrix in args[-2:])
        return 1 + strided + (name == "addmm" and args[0].dim() > 1)  # only a bias is added in the product itself
    if name == "native_layer_norm":
        return 1 + (not args[0].is_contiguous())
    return _LAUNCHES.get(name, 1)


def _arithmetic(operand: Tensor, of_float32: str = "float32") -> str:
    return {1: "fp8", 2: "16-bit"}.get(operand.element_size(), of_float32)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest at most one list deep."""
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


def _signature(value: Any) -> tuple[Any, ...]:
    """All of an argument that the shape of a result can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


class _Operators(TorchDispatchMode):
    """Notes each operator. torch works out many shapes in slow Python, and layers repeat, so they are remembered."""

    def __init__(self, note: Callable[[str, tuple[Any, ...], list[Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note
        self._known: dict[Hashable, Callable[[Tensor], Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        key = func, _signature(args), _signature(list((kwargs or {}).items()))
        if known := self._known.get(key):
            result = known(args[0])
        else:
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and result.is_meta and func.overloadpacket.__name__ not in _NO_LAUNCH:
                like = partial(torch.empty_strided, result.shape, result.stride(), dtype=result.dtype, device="meta")
                if not func._schema.is_mutable:
                    self._known[key] = lambda _: like()
                elif result is args[0]:
                    self._known[key] = lambda first: first
        if (results := _tensors([result])) and results[0].is_meta:
            self._note(func.overloadpacket.__name__, args, results)
        return result


class _FusedAttention(TorchFunctionMode):
    """Counts torch's attention as the one kernel that it is on CUDA. On meta tensors it would store every score."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        q, k, v, *mask = _tensors(args)
        operation = Operation("fused attention", 1 + 2 * len(mask), activation_bytes=2 * q.nbytes + k.nbytes + v.nbytes)
        operation.flops, operation.arithmetic = 4 * q.numel() * k.shape[-2], _arithmetic(q)
        operation.programs = cdiv(q.shape[:-1].numel(), _TILE)
        self._step.operations.append(operation)
        return q.new_empty(q.transpose(-2, -3).shape).transpose(-2, -3)


class _Reads(TorchFunctionMode):
    """Counts reads of a meta tensor's values, and gives them zeros. An operator whose shape depends on them raises."""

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
