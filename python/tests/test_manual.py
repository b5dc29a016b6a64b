"""The code in the manual and the notebook runs."""

import json
import re


def test_the_first_lines_give_gradients(pytestconfig):
    manual, names = (pytestconfig.rootpath / "docs/python.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert all(x.grad.norm() > 0 for x in names["module"].parameters())


def test_the_notebook_shows_a_vanishing_gradient_and_its_cure(pytestconfig):
    notebook, names = json.loads((pytestconfig.rootpath / "examples/python/audit.ipynb").read_bytes()), {}
    exec(
        "\n".join("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"), names
    )
    assert "vanish" in repr(names["before"]) and "vanish" not in repr(names["after"])
