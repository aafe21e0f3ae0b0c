"""llama.cpp's server on loopback, with a Llama checkpoint that is converted to Q8_0 on first use."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import gguf
import httpx
from safetensors.torch import load_file

from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.scheduler.errors import Unsupported

SLOTS = 8
SLOT_TOKENS = 1024


class LlamaServer(NamedTuple):
    url: str
    pid: int
    features: str  # of the CPU, that it was compiled to use


@contextmanager
def llama_server(source: str, threads: int) -> Iterator[LlamaServer]:
    """Starts the `llama-server` that is on the PATH, or in `build/llama`, and waits until it is ready."""
    if not (program := shutil.which("llama-server") or shutil.which("build/llama/bin/llama-server")):
        raise Unsupported("llama.cpp's llama-server is not on the PATH: `make build/llama` installs it")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model = cached(source, "q8_0.gguf", lambda path: _convert(Checkpoint(source), path))
    flags = {"-m": model, "--host": "127.0.0.1", "--port": port, "-t": threads, "-np": SLOTS, "-c": SLOTS * SLOT_TOKENS}
    command = [
        program,
        "--jinja",
        "--offline",
        "--cache-ram",
        "0",
        *(str(each) for flag in flags.items() for each in flag),
    ]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _ready(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server has stopped: {Path(log.name).read_text(errors='replace')}")
                time.sleep(0.1)
            features = re.findall(r"\| (\w+) = 1|CPU : (\w+) = 1", Path(log.name).read_text(errors="replace"))
            yield LlamaServer(url, process.pid, " ".join(map("".join, features)))
        finally:
            process.kill()


def cached(source: str, kind: str, write: Callable[[Path], object]) -> Path:
    """A checkpoint in another format, which `write` makes if the user's cache lacks it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "antiphon"
    if not (path := cache / f"{source.replace('/', '--')}-{kind}").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            write(Path(scratch) / "model")
            (Path(scratch) / "model").rename(path)
    return path


def _ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def _convert(checkpoint: Checkpoint, path: Path) -> None:
    """Writes a checkpoint of SmolLM2's kind as GGUF."""
    config, writer = checkpoint.json("config.json"), gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads(checkpoint.file("tokenizer.json").read_bytes())
    ids, control = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens := sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(checkpoint.json("tokenizer_config.json")["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(checkpoint.file("model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):  # its RoPE pairs neighbours, and transformers' pairs halves
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.dim() == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(str(names.get_name(name, [".weight"])), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
