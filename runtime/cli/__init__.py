"""The `antiphon` command: its arguments, and how it fails."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from antiphon._version import __version__
from antiphon.model_defs.registry import DEFAULT_CLONING_MODEL, DEFAULT_FRAME_MODEL, DEFAULT_MODEL, DEFAULT_SPEECH_MODEL
from antiphon.scheduler.errors import AntiphonError

# Each is a module of antiphon.profiling.benchmarks with a `run(device)`.
_BENCHMARKS = {
    "voice": ("voice_bench", "the default models beside a peer stack"),
    "host": ("host_bench", "the engine's own time per tick"),
    "serve": ("serve_bench", "the server's CPU for each frame, and what it adds to the library's latency"),
    "isolation": ("isolation_bench", "a live caller beside each kind of misbehaving client"),
    "waves": ("waves_bench", "deadline waves beside first-come-first-served, in simulation"),
    "kernels": ("kernel_bench", "each kernel beside its baselines"),
    "precision": ("precision_bench", "the error of each narrower precision, on trained weights"),
    "policy": ("policy_bench", "MiniCPM-o's duplex policy beside a loop over rows"),
    "token2wav": ("token2wav_bench", "MiniCPM-o's codec beside stepaudio2"),
    "mimi": ("mimi_bench", "the codec of Moshi and PersonaPlex beside the moshi package's"),
    "codecs": ("codecs_bench", "the codecs of EasyMagpie and VoiceChat beside NVIDIA's"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    module, function = arguments.run
    if ":" in getattr(arguments, "model", ""):  # its module may be in this folder. Child processes import it too
        sys.path.append(os.getcwd())
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.getcwd()]))
    stops = [stop for stop in signal.Signals if stop.name in ("SIGTERM", "SIGHUP")]
    stops = [stop for stop in stops if signal.getsignal(stop) == signal.SIG_DFL]
    for stop in stops:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))  # unwinds, and so leaves no half-written file
    try:
        getattr(import_module(f"antiphon.cli.{module}"), function)(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AntiphonError, OSError) as error:
        print("antiphon:", *str(error).split(), file=sys.stderr)
        return 1
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="antiphon", description="A lean runtime for live speech models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"antiphon {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(run=(module, name))
        _shared_options(added, json=name != "serve")
        return added

    talk = command("talk", "speech", "answer a question aloud")
    question = talk.add_mutually_exclusive_group(required=True)
    question.add_argument(
        "input", nargs="?", metavar="IN", help="any common audio or video file, or - for standard input"
    )
    question.add_argument("--text", help="a written question")
    question.add_argument("--mic", action="store_true", help="a live conversation, until Ctrl-C; wear headphones")
    _speech_options(talk, DEFAULT_MODEL, "answer.wav")
    talk.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a JPEG or PNG to ask about; may be repeated"
    )
    talk.add_argument("--language", help="of the question, such as de, or auto (default: en)")
    talk.add_argument("--instructions", help="the system prompt")
    talk.add_argument(
        "--listen-first", type=int, metavar="SECONDS", help="for a model with listen_first: how long it listens"
    )
    talk.add_argument(
        "--tail", type=_whole(0), metavar="SECONDS", help="silence after IN, for frame models (default: 10)"
    )

    say = command("say", "speech", "speak text")
    say.add_argument("text", metavar="TEXT", help="the text, or - to speak standard input as it arrives")
    _speech_options(say, DEFAULT_SPEECH_MODEL, "speech.wav")

    _serve_options(command("serve", "serve", "serve a model to voice clients and a browser page"))
    _profile_options(command("profile", "profile", "show where the engine's time goes, with Nsight Systems"))
    summary = "fetch what a model needs, so that it then runs offline"
    _download_options(commands.add_parser("download", help=summary, description=summary, allow_abbrev=False))
    _check_options(command("check", "check", "hold a short call with a checkpoint, and report which stage fails"))
    command("doctor", "bench", "show the device and the back end of each kernel")
    summary = "bounds and a simulation of the live calls that a GPU can hold; needs no GPU and no weights"
    _plan_options(commands.add_parser("plan", help=summary, description=summary, allow_abbrev=False))
    benchmarks = command("bench", "bench", "measure speed").add_subparsers(required=True, dest="benchmark")

    def benchmark(name: str, summary: str) -> argparse.ArgumentParser:
        added = benchmarks.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _shared_options(added, default=argparse.SUPPRESS)  # a default here would undo a flag given before the name
        return added

    for name, (module, summary) in _BENCHMARKS.items():
        benchmark(name, summary).set_defaults(module=module)
    _capacity_options(benchmark("capacity", "the most live callers of whom 99 in 100 never hear a gap"))
    soak = benchmark("soak", "callers who vanish, stall, cancel and resume, on a server with tiny weights")
    soak.set_defaults(run=("bench", "soak"))
    soak.add_argument("--model", default=DEFAULT_FRAME_MODEL, help="(default: %(default)s)")
    soak.add_argument("--seconds", type=_whole(1), default=1200, help="(default: 1200)")
    soak.add_argument("--webrtc", action="store_true", help="also call by WebRTC, over this machine's own address")
    _seed_tts_options(benchmark("seed-tts", "have a model read a seed-tts-eval list aloud: its speed and its WER"))
    return parser


def _shared_options(parser: argparse.ArgumentParser, json: bool = True, **default: Any) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)", **default)
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON object on standard output", **default)


def _weights_options(parser: argparse.ArgumentParser, model: str) -> None:
    add = parser.add_argument
    add("--model", default=model, help=f"a built-in model, or package.module:Class (default: {model})")
    add("--weights", help="a hub id, a folder, random or tiny; or parts, as ear=openai/whisper-tiny,thinker=FOLDER")


def _model_options(parser: argparse.ArgumentParser, model: str) -> None:
    _weights_options(parser, model)
    parser.add_argument("--precision", help="int8 or float32 on a CPU; bfloat16, fp8 or float32 on a GPU")


def _kv_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kv-cache", choices=["int8", "int4", "fp8"], help="narrower pages, which hold more calls")


def _model_option_flag(parser: argparse.ArgumentParser) -> None:
    summary = "one of the model's options, such as vision=false; may be repeated"
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help=summary)


def _runtime_options(parser: argparse.ArgumentParser, model: str) -> None:
    add = parser.add_argument
    _model_options(parser, model)
    _model_option_flag(parser)
    _kv_cache_option(parser)
    add("--attention", choices=["vllm", "flashinfer"], help="on a GPU (default: $ANTIPHON_ATTENTION, or vllm)")
    add("--threads", type=_whole(1, 1024), metavar="N", help="on a CPU (default: the cores that are free)")
    add("--eager", action="store_true", help="launch each kernel by itself, with no CUDA graphs")
    add("--unchecked", action="store_true", help="skip the checks of kernels and graphs when a GPU starts")


def _speech_options(parser: argparse.ArgumentParser, model: str, output: str) -> None:
    parser.set_defaults(default_output=output)
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help=f".wav, .flac, .ogg or .mp3; - streams WAV (default: {output})")
    _runtime_options(parser, model)
    add(
        "--voice",
        help="a voice's name, such as en_US-john-medium; for a model that clones, an audio file to imitate",
    )
    add("--speed", type=float, help="of a Piper voice, from 0.25 to 4 (default: 1)")
    add("--seed", type=int, help="makes the output repeatable")


def _serve_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def repeated(flag: str, metavar: str, summary: str) -> None:
        add(flag, action="append", default=[], metavar=metavar, help=f"{summary}; may be repeated")

    _runtime_options(parser, DEFAULT_MODEL)
    repeated("--voice", "NAME[=FILE]", "a voice to offer, or a recording to imitate. The first is the default")
    add("--instructions", help="the system prompt of callers who give none")
    add("--language", help="of callers who name none, such as de, or auto (default: en)")
    add("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    add("--port", type=_whole(0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    add("--api-key", help="every model route then needs it (default: $ANTIPHON_API_KEY)")
    add("--allow-unauthenticated", action="store_true", help="serve beyond loopback with no key")
    repeated("--allow-origin", "ORIGIN", "another site whose pages may call, such as https://example.com")
    repeated("--limit", "NAME=NUMBER", "a limit of the runtime or the server, such as sessions=8")
    add("--workers", type=_whole(1, 64), metavar="N", help="processes for sockets (default: one for 150 live calls)")
    add("--tls-cert", metavar="FILE", help="a PEM certificate chain: the port then speaks HTTPS")
    add("--tls-key", metavar="FILE", help="its private key, if that is not in the same file")
    repeated("--ice-server", "URL", "for WebRTC, as stun:HOST or turn:USER:PASSWORD@HOST (default: none)")
    add("--replicas", type=_whole(1, 4096), metavar="N", help="run N engines on Ray")
    add("--ray-address", metavar="ADDRESS", help="the cluster for --replicas (default: a local one)")


def _download_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("download", "download"))
    _weights_options(parser, DEFAULT_MODEL)
    _model_option_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    parser.add_argument("--voice", action="append", default=[], help="a further voice to fetch; may be repeated")


def _check_options(parser: argparse.ArgumentParser) -> None:
    _runtime_options(parser, DEFAULT_MODEL)
    parser.add_argument("--quick", action="store_true", help="leave out the narrow settings, which each load it again")
    parser.add_argument("--recogniser", help="the Whisper that judges the speech (default: openai/whisper-base)")


def _plan_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("plan", "plan"))
    add = parser.add_argument
    add("--model", required=True, help="a built-in model, at its released size, or package.module:Class")
    add("--precision", default="bfloat16", choices=["bfloat16", "fp8", "float32"], help="(default: bfloat16)")
    add(
        "--gpu",
        default="h100",
        type=str.lower,
        help="h100, h200, gb200, a100, a100-40, l40s, l4, rtx4090, or a size in GiB (default: h100)",
    )
    add("--pictures-per-second", type=float, default=0, metavar="N", help="from each caller's camera (default: 0)")
    _model_option_flag(parser)
    add("--seconds", type=_whole(1), help="the calls' max_seconds (default: as long as the context allows)")
    _kv_cache_option(parser)
    add("--context-tokens", type=_whole(1), metavar="N", help="the limit of that name (default: the model's)")
    add("--costs", metavar="FILE", help="stage costs that `bench capacity` or the GPU check measured, to simulate with")
    add("--json", action="store_true", help="print one JSON object on standard output")


def _load_options(parser: argparse.ArgumentParser, model: str, output: str) -> None:
    add = parser.add_argument
    _runtime_options(parser, model)
    add("--seconds", type=_whole(1), default=10, help="that each caller stays (default: 10)")
    add("--call-seconds", type=_whole(1), metavar="N", help="fill the contexts, as at the end of calls this long")
    add("-o", "--output", default=output, metavar="DIR", help=f"for the report and its picture (default: {output})")


def _profile_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _load_options(parser, DEFAULT_MODEL, "profile")
    add("--sessions", type=_whole(1), default=1, metavar="N", help="live callers (default: 1)")
    add("--nsys", metavar="PROGRAM", help="(default: nsys from PATH, or else torch's profiler)")


def _capacity_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("profile", "capacity"))
    add = parser.add_argument
    _load_options(parser, DEFAULT_SPEECH_MODEL, "capacity")
    add("--url", help="a server to measure: ours, vllm-omni's, or Moshi's if it ends in /api/chat")
    add("--api-key", help="of that server (default: $ANTIPHON_API_KEY)")
    add("--start", type=_whole(1), default=1, metavar="N", help="callers in the first probe (default: 1)")
    add("--most", type=_whole(1), metavar="N", help="callers to try (default: 64 on a CPU, a GPU's slots, or 1000)")


def _seed_tts_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=("bench", "seed_tts"))
    add = parser.add_argument

    def number(flag: str, least: int, default: int, summary: str) -> None:
        add(flag, type=_whole(least), default=default, metavar="N", help=f"{summary} (default: {default})")

    add("path", metavar="PATH", help="a seed-tts-eval folder, or a list such as its meta.lst")
    add("-o", "--output", default="seed-tts", metavar="DIR", help="for the audio and report.json (default: seed-tts)")
    _model_options(parser, DEFAULT_CLONING_MODEL)
    add("--url", help="a server to measure in place of a model in this process: ours or vllm-omni's")
    add("--api-key", help="of that server (default: $ANTIPHON_API_KEY)")
    add("--language", choices=["en", "zh"], help="(default: a folder's English list; a list's own language)")
    number("--count", 0, 4, "targets, from the top; 0 is all")
    add("--shuffle", action="store_true", help="shuffle the list first")
    number("--seed", 0, 0, "of the shuffle, and of the first run's sessions")
    number("--concurrency", 1, 1, "sessions at once")
    number("--warmups", 0, 2, "sessions that are not measured")
    number("--runs", 1, 1, "passes over the targets")
    number("--timeout", 1, 210, "seconds after which a target has failed")
    add("--recogniser", help="a Whisper's hub id or folder, or none (default: base on a CPU, large-v3 on a GPU)")


def _whole(least: int, most: int = 2**32 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return parse
