"""Fine-tunes language models, and generates with them. docs/language.md has the formats."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from . import _native
from ._model import Device
from ._reports import Report, RowAudit, parsed
from ._values import FilePath, settings

# The seconds between two lines of progress.
SILENCE = 10


class _Listener:
    def __init__(self, verbose: bool, on_text: Callable[[str], object] | None = None) -> None:
        self._verbose = verbose
        self._on_text = on_text
        self._last_line = time.monotonic()

    def __call__(self, kind: str, text: str) -> None:
        event = parsed(text)
        if kind == "notice":
            warnings.warn(event, stacklevel=1)
        elif kind == "download":
            self._say(f"{event.file}: {event.done >> 20} of {(event.size or 0) >> 20} MiB")
        elif kind == "progress":
            now, steps = event
            pace = f"{now.tokens_per_second:.0f} tokens/s"
            self._say(
                f"epoch {now.epoch}  step {now.steps}/{steps}  loss {now.loss:.4f}  {pace}", now.finished
            )
        elif self._on_text and event:
            self._on_text(event)

    def _say(self, line: str, is_due: object = False) -> None:
        if self._verbose and (is_due or time.monotonic() - self._last_line > SILENCE):
            print(line, file=sys.stderr, flush=True)
            self._last_line = time.monotonic()


def finetune(
    model: FilePath,
    input: FilePath,
    out: FilePath,
    *,
    test_input: FilePath | None = None,
    adapters: FilePath | None = None,
    lora: int | None = None,
    log: FilePath | None = None,
    html: FilePath | None = None,
    check: bool = False,
    device: str | int | Device = "auto",
    verbose: bool = True,
    **options: Any,
) -> Report:
    """Trains adapters for a language model on a file of chats, and writes them to the folder `out`.

    `model` is a folder, a name on Hugging Face or a GGUF file. The other arguments are the command's flags,
    such as `epochs`, `batch`, `lr`, `validation`, `quantize`, `merge` and `resume`, and the options of a
    Trainer. After Ctrl-C it saves its place.
    """
    test = None if test_input is None else os.fspath(test_input)
    given = settings({"test_input": test, "lora_rank": lora, **options})
    native = Device(device)._native
    files = (log, html, check)
    report: Report = parsed(
        _native.finetune(native, (model, adapters), (input, out), files, given, _Listener(verbose))
    )
    return report


def generate(
    model: FilePath,
    prompt: str,
    *,
    adapters: FilePath | None = None,
    on_text: Callable[[str], object] | None = None,
    device: str | int | Device = "auto",
    verbose: bool = True,
    **options: Any,
) -> str:
    """A language model's answer to a user's turn. `on_text` gets it as it comes.

    The other arguments are `system`, `max_tokens`, `temperature` and `seed`, and a Predictor's options.
    """
    listener = _Listener(verbose, on_text)
    return _native.generate(Device(device)._native, (model, adapters), prompt, settings(options), listener)


def audit_chats(
    model: FilePath,
    input: FilePath,
    *,
    test_input: FilePath | None = None,
    adapters: FilePath | None = None,
    device: str | int | Device = "auto",
    verbose: bool = True,
    **options: Any,
) -> RowAudit:
    """Like `audit_rows`, for a language model and a file of chats, each of which is a row."""
    native = Device(device)._native
    files = (input, test_input)
    return RowAudit(
        _native.audit_chats(native, (model, adapters), files, settings(options), _Listener(verbose))
    )
