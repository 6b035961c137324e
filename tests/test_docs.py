import inspect
import pkgutil
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from skad.detectors import AutoencoderDetector
from tests.data import DETECTORS

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)
    detectors = [value for value in namespace.values() if isinstance(value, AutoencoderDetector)]
    for detector in filter(lambda d: hasattr(d, "history_"), detectors):
        assert np.isfinite(detector.history_[:, "train_loss"]).all()


def test_every_name_in_the_api_page_exists_and_is_documented():
    names = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)
    assert len(names) > 15
    assert all(pkgutil.resolve_name(name).__doc__ for name in names)


@pytest.mark.parametrize("detector", DETECTORS)
def test_help_describes_every_parameter(detector):
    described = re.findall(r"^([\w, ]+) : ", inspect.getdoc(detector), re.M)
    assert set(", ".join(described).split(", ")) == set(detector().get_params())
