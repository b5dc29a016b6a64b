import pytest

import nilgrad


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def device(request):
    return nilgrad.Device(request.param)
