"""Hands tensors to layers by name and shape, from files or from a seed."""

import copy
import math
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor

from antiphon.kernels.linear import Linear
from antiphon.model_defs.checkpoint import Checkpoint, reading
from antiphon.model_defs.model import Precision
from antiphon.scheduler.errors import WeightsError

Loaders = Mapping[str, Callable[[], Tensor]]


class Weights:
    """With no `loaders`, each tensor is noise seeded by its name. `weights / "x"` is the part under the prefix `x.`."""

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

    def get(self, name: str, *shape: int) -> Tensor:
        return self.stored(name, *shape).to(self.device, self.precision.dtype)

    def stored(self, name: str, *shape: int) -> Tensor:
        """In the checkpoint's own dtype, and not yet on the device."""
        name = self._prefix + name
        if self.device.type == "meta" and self._loaders is None:
            return torch.empty(shape, device="meta")
        if self._loaders is None:
            return _noise(self.source, name, shape)
        if name not in self._loaders:
            raise WeightsError(f"{self.source} lacks the tensor {name}")
        tensor = self._loaders[name]()
        if tensor.shape != shape:
            raise WeightsError(f"{name} in {self.source} has shape {list(tensor.shape)}, not {list(shape)}")
        self._unused.discard(name)
        return tensor

    def affine(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        return self.get(f"{name}.weight", *shape), self.get(f"{name}.bias", shape[0])

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(weight, bias, int8=self.precision is Precision.INT8)

    def finish(self, *ignored: str) -> None:
        """Fails if the checkpoint holds a tensor that nothing took: it would be a different model."""
        if unused := sorted(name for name in self._unused if not name.endswith(ignored)):
            raise WeightsError(f"{self.source} has {len(unused)} tensors that the model does not use: {unused[0]}, ...")


def safetensors_loaders(*paths: Path) -> Loaders:
    """Each tensor is copied out of a mapping of its own, so that loading never keeps a whole file resident."""

    def load(path: Path, name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor.clone()

    loaders: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        with reading(path), safe_open(path, "pt") as file:
            loaders |= {name: partial(load, path, name) for name in file.keys()}  # noqa: SIM118
    return loaders


def checkpoint_loaders(checkpoint: Checkpoint) -> Loaders:
    if whole := checkpoint.find("model.safetensors"):
        return safetensors_loaders(whole)
    if not checkpoint.find("model.safetensors.index.json"):
        raise WeightsError(f"{checkpoint.source} has no model.safetensors, whole or in shards")
    shards = sorted(set(checkpoint.json("model.safetensors.index.json")["weight_map"].values()))
    return safetensors_loaders(*(checkpoint.file(Path(shard).name) for shard in shards))


def _noise(source: str, name: str, shape: tuple[int, ...]) -> Tensor:
    """Scaled so that a signal keeps its size through a layer."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{source}/{name}".encode())))
    if name == "model.embed_tokens.weight":  # a row is the signal itself, and is summed over nothing
        return values
    if len(shape) > 1:
        return values.mul_(math.prod(shape[1:]) ** -0.5)
    return values * 0.1 + name.endswith(("weight", "gamma"))  # a norm's gain is about 1, a bias about 0
