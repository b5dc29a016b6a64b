from pathlib import Path

import pytest

from command import ROOT, Command


def pytest_addoption(parser):
    parser.addoption(
        "--nilgrad", type=Path, default=ROOT / "target/debug/nilgrad", help="the command to test"
    )
    parser.addoption("--device", default="gpu", help="where the command runs, unless a test says")


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def device(request):
    # The tests of the command alone run without the package.
    import nilgrad

    return nilgrad.Device(request.param)


@pytest.fixture
def command(request, tmp_path):
    return Command(
        request.config.getoption("nilgrad").resolve(), tmp_path, request.config.getoption("device")
    )
