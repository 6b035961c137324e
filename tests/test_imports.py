import re
import subprocess
import sys
from pathlib import Path

import skad

# In the order of the data's flow. A part may import from earlier lines only.
LAYERS = [
    {"_atomic", "_extras", "_warn", "_parameters", "_parts"},
    {"_labels", "inputs", "metrics"},
    {"nn", "synthetic", "datasets", "model_selection"},
    {"features"},
    {"scoring"},
    {"splitting"},
    {"recipes"},
    {"choosing"},
    {"training"},
    {"detectors"},
    {"_display", "_onnx"},
    {"plot"},
    {"cli"},
    {"__init__", "__main__"},
]


def test_imports_follow_the_flow_of_data():
    root, level = Path(skad.__file__).parent, {n: at for at, row in enumerate(LAYERS) for n in row}
    for path in root.rglob("*.py"):
        part = path.relative_to(root).parts[0].removesuffix(".py")
        imports = re.findall(r"^ *from skad\.(\w+)(\.\w+)?", path.read_text("utf-8"), re.M)
        for other, inner in imports:
            assert other == part or (level[other] < level[part] and not inner), (path, other)


def test_a_fit_loads_no_extra(tmp_path):
    script = (
        "import sys, numpy, skad; X = numpy.random.rand(30, 16, 16);"
        "[skad.ACBAutoencoder(max_epochs=1, checkpoint_dir='.', device='cpu').fit(X).score(X)"
        " for _ in range(2)];"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "skorch" in loaded.split()
    assert not {"timm", "matplotlib", "onnx"} & set(loaded.split())
