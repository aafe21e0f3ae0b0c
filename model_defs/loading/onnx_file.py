"""Reads an ONNX file as data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon.model_defs.loading.checkpoint import not_finite, reading
from antiphon.scheduler.errors import WeightsError


def read_onnx(path: Path) -> tuple[Sequence[Any], dict[str, NDArray[Any]]]:
    """The graph's nodes, and its initialisers by name. Refuses weights in other files, or not finite."""
    import onnx

    with reading(path):
        graph = onnx.load(path, load_external_data=False).graph
        constants = [attribute.t for node in graph.node for attribute in node.attribute]
        if any(tensor.external_data for tensor in (*graph.initializer, *constants)):
            raise WeightsError(f"{path} keeps tensors in other files")
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for name, array in arrays.items():
        # A lone infinity is no weight: graphs fill masks and bound ranges with one.
        if array.dtype.kind == "f" and not (np.isfinite(array) if array.size > 1 else ~np.isnan(array)).all():
            raise not_finite(name, path)
    return graph.node, arrays
