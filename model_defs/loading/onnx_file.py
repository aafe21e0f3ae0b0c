"""Reads an ONNX file as data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from antiphon.model_defs.loading.checkpoint import reading
from antiphon.scheduler.errors import WeightsError


def read_onnx(path: Path) -> tuple[Sequence[Any], dict[str, NDArray[Any]]]:
    """The graph's nodes, and its initialisers by name. A file that points to other files is refused."""
    import onnx

    with reading(path):
        graph = onnx.load(path, load_external_data=False).graph
        constants = [attribute.t for node in graph.node for attribute in node.attribute]
        if any(tensor.external_data for tensor in (*graph.initializer, *constants)):
            raise WeightsError(f"{path} keeps tensors in other files")
        return graph.node, {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
