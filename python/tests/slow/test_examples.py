"""The example that downloads a pretrained model."""

import subprocess
import sys


def test_the_classifier_learns(pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "examples/python/fine_tune.py", "--device", "cpu"]
    assert (
        "2 of 2 new sentences"
        in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    )
