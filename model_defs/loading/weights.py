"""Hands tensors to layers by name and shape, from files or from a seed."""

import copy
import math
import zlib
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from io import BytesIO
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from antiphon.kernels.linear import Linear
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.loading.checkpoint import Checkpoint, is_pointer, not_finite, read_json, reading
from antiphon.scheduler.errors import WeightsError

Loaders = Mapping[str, Callable[[], Tensor]]

_MOST_NAMED = 5


class Weights:
    """A checkpoint's tensors, or with no `loaders`, noise seeded by name. `weights / "x"` is the part under `x.`."""

    least_fp8 = 2**22  # weights in a matrix. Halving a smaller one saves less time than a launch takes

    def __init__(self, source: str, loaders: Loaders | None, device: torch.device, precision: Precision) -> None:
        self.source = source
        self.device = device
        self.precision = precision
        self._loaders = loaders
        self._unused = set(loaders or ())
        self._prefix = ""

    def __truediv__(self, name: str | int) -> Self:
        part = copy.copy(self)
        part._prefix = f"{self._prefix}{name}."
        return part

    def in_precision(self, precision: Precision) -> Self:
        """The same tensors, handed out in another precision."""
        other = copy.copy(self)
        other.precision = precision
        return other

    def get(self, name: str, *shape: int) -> Tensor:
        return self.stored(name, *shape).to(self.device, self.precision.dtype)

    def exact(self, name: str, *shape: int) -> Tensor:
        """A tensor in float32, at every precision."""
        return self.stored(name, *shape).to(self.device, torch.float32)

    def buffer(self, name: str, generated: Tensor) -> Tensor:
        """A tensor that noise cannot stand in for: the checkpoint's or else `generated`, in the latter's dtype."""
        found = generated if self._loaders is None else self.stored(name, *generated.shape)
        return found.to(self.device, generated.dtype)

    def stored(self, name: str, *shape: int) -> Tensor:
        """A tensor in the checkpoint's own dtype, and not always on the device yet."""
        name = self._prefix + name
        if self.device.type == "meta" and self._loaders is None:
            return torch.empty(shape, dtype=self.precision.dtype, device="meta")
        if self._loaders is None:
            # A host takes minutes over billions of values. Tiny weights are the same on every device.
            return _noise(self.source, name, shape, self.device if self.source == "random" else torch.device("cpu"))
        if name not in self._loaders:
            raise WeightsError(f"{self.source} lacks the tensor {name}")
        tensor = self._loaders[name]()
        if tensor.shape != shape:
            raise WeightsError(f"{name} in {self.source} has shape {list(tensor.shape)}, not {list(shape)}")
        self._unused.discard(name)
        return self._finite(name, tensor)

    def _finite(self, name: str, tensor: Tensor) -> Tensor:
        """Any NaN or infinity shows in the extremes, which take a fiftieth of the time of `isfinite`."""
        if self._loaders is not None and tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
            values = tensor if tensor.itemsize > 1 else tensor.bfloat16()  # fp8 has no reductions
            if not all(map(math.isfinite, values.aminmax())):
                raise not_finite(name, self.source)
        return tensor

    def has(self, name: str) -> bool:
        return self._loaders is not None and self._prefix + name in self._loaders

    def shape(self, name: str) -> torch.Size:
        """A stored tensor's shape, for checkpoints that come without their sizes."""
        if not self._loaders or not self.has(name):
            raise WeightsError(f"{self.source} lacks the tensor {self._prefix}{name}")
        return self._loaders[self._prefix + name]().shape

    def affine(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        return self.get(f"{name}.weight", *shape), self.get(f"{name}.bias", shape[0])

    def normed(self, name: str, *shape: int) -> Tensor:
        """A weight that was trained as a direction and a gain per row, in either of torch's two spellings."""
        old = self.has(f"{name}.weight_g")
        keys = ("weight_g", "weight_v") if old else [f"parametrizations.weight.original{index}" for index in (0, 1)]
        gain = self.stored(f"{name}.{keys[0]}", shape[0], *[1] * (len(shape) - 1)).float()
        direction = self.stored(f"{name}.{keys[1]}", *shape).float()
        weight: Tensor = direction * (gain / direction.flatten(1).norm(dim=1).view_as(gain))
        return self._finite(self._prefix + name, weight).to(self.device, self.precision.dtype)  # a row of zeros is 0/0

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(weight, bias, int8=self.precision is Precision.INT8)

    def layer_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """A linear layer within a decoder's layer. Only those may be in fp8: an ear's or a head's never is."""
        large = weight.numel() >= self.least_fp8 and not any(side % 16 for side in weight.shape)
        return (
            Linear(weight, bias, fp8=True) if large and self.precision is Precision.FP8 else self.linear(weight, bias)
        )

    def residual(self, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Makes a layer that adds x @ weight.T to a stream, in place. The product makes the sum, saving a launch."""
        if self.precision is not Precision.INT8:
            return partial(Tensor.addmm_, mat2=weight.T)
        product = self.linear(weight)
        return lambda stream, x: stream.add_(product(x))

    def finish(self, *ignored: str) -> None:
        """Fails if the checkpoint holds a tensor that nothing took and no `ignored` glob matches."""
        if unused := sorted(n for n in self._unused if not any(fnmatchcase(n, pattern) for pattern in ignored)):
            named = ", ".join(unused[:_MOST_NAMED]) + (", ..." if len(unused) > _MOST_NAMED else "")
            raise WeightsError(f"{self.source} has {len(unused)} tensors that the model does not use: {named}")


def safetensors_loaders(*paths: Path) -> Loaders:
    """A loader for each tensor of these files. Each maps the file anew, so that a whole file is never kept resident."""

    def load(path: Path, name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor.clone()

    loaders: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        with reading(path), safe_open(path, "pt") as file:
            loaders |= {name: partial(load, path, name) for name in file.keys()}  # noqa: SIM118
    return loaders


def load_tensors(path: Path, data: bytes | None = None) -> Any:
    """Loads a file of `torch.save`, or its `data`. One that would run code or build other objects is refused."""
    with reading(path):
        try:
            return torch.load(path if data is None else BytesIO(data), "cpu", weights_only=True)
        except UnpicklingError as error:
            if is_pointer(path):
                raise
            raise WeightsError(f"{path} is damaged, or holds objects besides tensors, which are never built") from error


def state_dict_loaders(path: Path, data: bytes | None = None) -> Loaders:
    state = load_tensors(path, data)
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise WeightsError(f"{path} is not a plain mapping of names to tensors")
    return {name: tensor.detach for name, tensor in state.items()}


def checkpoint_loaders(checkpoint: Checkpoint) -> Loaders:
    path = checkpoint.file("model.safetensors", "model.safetensors.index.json")
    if path.suffix != ".json":
        return safetensors_loaders(path)
    shards = sorted(set(read_json(path)["weight_map"].values()))
    return safetensors_loaders(*(checkpoint.file(Path(shard).name) for shard in shards))


def _noise(source: str, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A generated tensor, scaled so that a signal keeps its size through a layer."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{source}/{name}".encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if name.endswith("original0"):  # the length of each row of a normed weight
        return values * 0.1 + 1
    if name.endswith("model.embed_tokens.weight"):  # a row is the signal itself, and is summed over nothing
        return values
    if len(shape) > 1:
        return values.mul_(math.prod(shape[1:]) ** -0.5)
    return values * 0.1 + (1 if name.endswith(("weight", "gamma", "alpha")) else 0)  # a norm's gain, or a bias
