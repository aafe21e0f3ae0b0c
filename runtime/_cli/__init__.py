"""The `antiphon` command: its arguments, and how it fails."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from antiphon import __version__
from antiphon.scheduler.errors import AntiphonError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    module, function = arguments.run
    stops = [stop for stop in signal.Signals if stop.name in ("SIGTERM", "SIGHUP")]
    stops = [stop for stop in stops if signal.getsignal(stop) == signal.SIG_DFL]
    for stop in stops:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))  # unwinds, and so leaves no half-written file
    try:
        getattr(import_module(f"antiphon._cli.{module}"), function)(arguments)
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
        added.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
        added.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        return added

    talk = command("talk", "speech", "answer a question aloud")
    question = talk.add_mutually_exclusive_group(required=True)
    question.add_argument("input", nargs="?", metavar="IN", help="any common audio file, or - for standard input")
    question.add_argument("--text", help="a written question")
    question.add_argument("--mic", action="store_true", help="a live conversation, until Ctrl-C; wear headphones")
    _speech_options(talk, "cascade", "answer.wav")
    talk.add_argument("--instructions", help="the system prompt")

    say = command("say", "speech", "speak text")
    say.add_argument("text", metavar="TEXT", help="the text, or - to speak standard input as it arrives")
    _speech_options(say, "piper", "speech.wav")

    command("doctor", "reports", "show the device and the back end of each kernel")
    bench = command("bench", "reports", "measure speed")
    bench.add_argument("benchmark", choices=["voice", "host", "kernels"])
    return parser


def _speech_options(parser: argparse.ArgumentParser, model: str, output: str) -> None:
    parser.set_defaults(default_output=output)
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help=f".wav, .flac, .ogg or .mp3; - streams WAV (default: {output})")
    add("--model", default=model, help=f"(default: {model})")
    add("--weights", help="a hub id, a folder, random or tiny; or parts, as ear=openai/whisper-tiny,thinker=FOLDER")
    add("--voice", help="a voice's name, such as en_US-john-medium")
    add("--seed", type=int, help="makes the output repeatable")
    add("--precision", help="int8 or float32 on a CPU; bfloat16 or float32 on a GPU")
