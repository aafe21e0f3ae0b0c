"""Weights that are not finite are refused as they load, in each format."""

import math
import shutil

import numpy as np
import onnx
import pytest
import torch
from real import voice_file
from safetensors.torch import save_file

from antiphon.cli import main
from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.loading.onnx_file import read_onnx
from antiphon.model_defs.loading.weights import Weights, safetensors_loaders, state_dict_loaders
from antiphon.scheduler.errors import WeightsError

FORMATS = {"safetensors": (save_file, safetensors_loaders), "pickle": (torch.save, state_dict_loaders)}


def stored(folder, tensors, format="safetensors"):
    save, loaders = FORMATS[format]
    save(tensors, folder / "weights")
    return Weights("somewhere", loaders(folder / "weights"), torch.device("cpu"), Precision.FLOAT32)


def graph_file(folder, array):
    graph = onnx.helper.make_graph([], "graph", [], [], [onnx.numpy_helper.from_array(np.float32(array), "w")])
    onnx.save(onnx.helper.make_model(graph), folder / "graph.onnx")
    return folder / "graph.onnx"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_bad_value_is_named_and_the_largest_good_ones_pass(tmp_path, format, dtype, value):
    good = torch.full((33, 31), torch.finfo(dtype).max)
    bad = good.clone()
    bad[17, 5] = value
    weights = stored(tmp_path, {"layer.good": good.to(dtype), "layer.bad": bad.to(dtype)}, format) / "layer"
    assert torch.equal(weights.get("good", 33, 31), good)
    with pytest.raises(WeightsError, match=r"layer\.bad in somewhere holds values that are not finite"):
        weights.get("bad", 33, 31)


def test_a_normed_weight_with_a_row_of_zeros_is_refused(tmp_path):
    weights = stored(tmp_path, {"conv.weight_g": torch.ones(2, 1), "conv.weight_v": torch.tensor([[1.0, 2], [0, 0]])})
    with pytest.raises(WeightsError, match="conv in somewhere"):
        weights.normed("conv", 2, 2)


@pytest.mark.parametrize("array", [[1, math.nan], [1, math.inf], [math.nan]])
def test_a_graph_is_refused(tmp_path, array):
    with pytest.raises(WeightsError, match=r"w in .*graph\.onnx holds values that are not finite"):
        read_onnx(graph_file(tmp_path, array))


def test_a_graph_may_fill_a_mask_with_infinity(tmp_path):
    assert read_onnx(graph_file(tmp_path, [-math.inf]))[1]["w"] == -math.inf


def test_say_refuses_a_voice_with_a_damaged_block(tmp_path, capsys):
    voice = onnx.load(voice_file())
    tensor = next(each for each in voice.graph.initializer if each.name == "enc_p.proj.weight")
    tensor.raw_data = tensor.raw_data[:4096] + b"\xff" * 4096 + tensor.raw_data[8192:]
    onnx.save(voice, path := tmp_path / "a.onnx")
    shutil.copy(f"{voice_file()}.json", f"{path}.json")
    assert main(["say", "Hello.", "--weights", str(path), "-o", str(tmp_path / "out.wav")]) == 1
    assert f"enc_p.proj.weight in {path} holds values that are not finite" in capsys.readouterr().err
    assert not (tmp_path / "out.wav").exists()
