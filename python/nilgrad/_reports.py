"""The library's reports. Their fields are the command's JSON keys."""

import html
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ._values import FilePath


class Report(SimpleNamespace):
    """Fields as attributes; `vars(report)` gives them as a dict."""


def parsed(text: str) -> Any:
    return json.loads(text, object_hook=lambda fields: Report(**fields))


class Audit(Report):
    """Where a gradient goes. As the last value of a notebook's cell, it shows its charts."""

    __slots__ = ("_page",)

    def __init__(self, report: str, page: str) -> None:
        super().__init__(**vars(parsed(report)))
        self._page = page

    def save_html(self, path: FilePath) -> None:
        Path(path).write_text(self._page, "utf-8")

    def _repr_html_(self) -> str:
        page = html.escape(self._page)
        style = "width:100%;height:900px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def __repr__(self) -> str:
        findings = [finding.message for finding in self.findings]
        return f"Audit(loss={self.loss}, nilpotency_index={self.nilpotency_index}, findings={findings})"


class RowAudit(Report):
    """Arrays with a value for each row: `loss`, `gradient_norm`, and `influence`, which is None without a
    test set. `ranking` has the rows' numbers, with the most likely to be mislabelled first."""

    def __init__(self, report: str) -> None:
        columns = json.loads(report)
        ranking = np.array(columns.pop("ranking"), np.int64)
        arrays = {
            name: None if rows is None else np.array(rows, np.float32) for name, rows in columns.items()
        }
        super().__init__(**arrays, ranking=ranking)
