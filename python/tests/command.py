"""Runs the `nilgrad` command, for the tests that compare it with other programs."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FASHION = Path("/usr/share/datasets/fashion-mnist")


class Command:
    """The command at `binary`, run in `folder`."""

    def __init__(self, binary, folder, device):
        self.binary = binary
        self.folder = folder
        self.device = device

    def call(self, *arguments):
        """What it prints. It must succeed."""
        done = subprocess.run(
            [self.binary, *arguments], cwd=self.folder, capture_output=True, encoding="utf-8"
        )
        assert done.returncode == 0, f"nilgrad {arguments}\n{done.stdout}{done.stderr}"
        return done.stdout

    def run(self, words, device=None):
        """Its report."""
        return json.loads(self.call(*words.split(), "--device", device or self.device, "--json"))


def expect(holds, finding):
    """An assertion whose finding `pytest -s` shows, since the manual quotes it."""
    print(finding)
    assert holds, finding
