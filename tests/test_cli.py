import csv
import errno
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from PIL import Image

import skad
from skad._atomic import atomic_path
from skad.cli import main

QUICK = "--epochs 2 --seed 0 --set channels=4,8"
posix = pytest.mark.skipif(os.name != "posix", reason="needs links, modes and signals")


def run(command):
    return main(command.split())


def read_csv(path="scores.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("cli"), np.random.default_rng(0)
    for folder, count in {"train": 40, "test/good": 20, "test/spot": 4}.items():
        (root / folder).mkdir(parents=True)
        for index in range(count):
            image = rng.integers(100, 130, (12, 16), dtype=np.uint8)
            if folder == "test/spot":
                image[2:8, 2:8] = 255
            Image.fromarray(image).save(root / folder / f"{index:02}.png")
    assert main(["fit", str(root / "train"), "-o", str(root / "d.joblib"), *QUICK.split()]) == 0
    return root


@pytest.fixture(autouse=True)
def _in_a_copy(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from skad.cli import main\n"
        "for command in ([], ['fit'], ['score'], ['calibrate'], ['export'], ['demo']):\n"
        "    assert main([*command, '--help']) == 0\n"
        "assert not {'torch', 'sklearn', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_python_m_skad_passes_on_the_exit_status():
    assert subprocess.run([sys.executable, "-m", "skad"], capture_output=True).returncode == 2


def test_fit_is_the_api(capsys):
    options = "--model acb --image-size 8x12 --tail both --n-sigma 2 --set error=plain"
    assert run(f"fit train -o acb.joblib {options} {QUICK}") == 0
    assert "Training" in capsys.readouterr().err
    expected = skad.ACBAutoencoder(
        image_size=(8, 12), tail="both", n_sigma=2, error="plain", max_epochs=2, channels=(4, 8)
    )
    expected.set_params(random_state=0).fit("train")
    saved = joblib.load("acb.joblib")
    assert saved.get_params() == expected.get_params()
    np.testing.assert_array_equal(saved.anomaly_score("test"), expected.anomaly_score("test"))


def test_fit_takes_a_tree_when_told_to(capsys):
    assert run(f"fit test -o all.joblib --all-normal --quiet {QUICK}") == 0
    out, err = capsys.readouterr()
    assert out == ""
    assert all(line.startswith("skad: warning: ") for line in err.splitlines())


def test_fit_groups_by_subfolder():
    shutil.copytree("train", "videos/a")
    shutil.copytree("test/good", "videos/b")
    assert (
        run(f"fit videos -o g.joblib --group-by-subfolder --set validation_fraction=0.1 {QUICK}")
        == 0
    )
    detector = joblib.load("g.joblib")
    assert detector.error_mean_ == pytest.approx(detector.anomaly_score("videos/b").mean(), 1e-4)


def test_score_writes_what_the_api_gives(capsys):
    assert run("score d.joblib test -o scores.csv --normal good") == 0
    assert "AUC 1.000" in capsys.readouterr().out
    header = b"path,anomaly_score,is_anomaly,p_value,reason\r\n"
    assert Path("scores.csv").read_bytes().startswith(header)
    rows, detector = read_csv(), joblib.load("d.joblib")
    assert [row["path"] for row in rows] == skad.list_images("test")
    assert [float(row["anomaly_score"]) for row in rows] == list(detector.anomaly_score("test"))
    assert [row["is_anomaly"] for row in rows] == [str(y == -1) for y in detector.predict("test")]
    assert [row["reason"] for row in rows] == detector.inspect("test").reasons


def test_an_unreadable_file_is_listed_and_sets_the_status(capsys):
    Path("test/good/00.png").write_bytes(b"")
    assert run("score d.joblib test/ -o scores.csv --report r.html --normal test/good/") == 3
    first, *others = read_csv()
    assert list(first.values()) == ["test/good/00.png", "", "unreadable", "", ""]
    assert [row["is_anomaly"] for row in others[-4:]] == ["True"] * 4
    assert "00.png" in capsys.readouterr().err
    assert "which have no score: 1<" in Path("r.html").read_text("utf-8")


def test_names_stay_text_and_still_open():
    os.rename("test/spot", "=1+1")
    os.rename("=1+1/00.png", '=1+1/é, "x";=2.png')
    assert run("score d.joblib =1+1 -o scores.csv") == 0
    assert Path("scores.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    paths = [row["path"] for row in read_csv()]
    assert paths[-1] == './=1+1/é, "x";=2.png'
    assert all(map(os.path.isfile, paths))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_an_undecodable_name_is_escaped():
    os.rename(b"test/spot/00.png", b"test/spot/\xff.png")
    assert run("score d.joblib test -o scores.csv --report r.html") == 0
    assert read_csv()[-1]["path"] == r"test/spot/\xff.png"
    assert r"test/spot/\xff.png" in Path("r.html").read_text("utf-8")


def test_the_csv_outlasts_a_failing_report(monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(skad.SparseCAEDetector, "inspect", fail)
    assert run("score d.joblib test -o scores.csv --report r.html") == 1
    assert len(read_csv()) == 24
    assert not os.path.exists("r.html")


def test_calibrate_replaces_the_rule():
    assert run("calibrate d.joblib test/good -o d.joblib --n-sigma 3") == 0
    detector = joblib.load("d.joblib")
    scores = detector.anomaly_score("test/good")
    assert detector.threshold_ == pytest.approx(scores.mean() + 3 * scores.std())
    assert run("calibrate d.joblib -o d.joblib --false-alarm-rate 0.1") == 0
    assert joblib.load("d.joblib").threshold_ == pytest.approx(np.sort(scores)[-2])


def test_a_new_rule_replaces_a_saved_confidence():
    def rule():
        saved = joblib.load("d.joblib")
        return saved.false_alarm_rate, saved.confidence, saved.contamination

    assert run(f"fit train -o d.joblib --false-alarm-rate 0.2 --confidence 0.9 {QUICK}") == 0
    assert rule() == (0.2, 0.9, None)
    assert run("calibrate d.joblib -o d.joblib --confidence 0.99") == 0
    assert rule() == (0.2, 0.99, None)
    sure = joblib.load("d.joblib").threshold_
    assert run("calibrate d.joblib -o d.joblib --false-alarm-rate 0.2") == 0
    assert rule() == (0.2, None, None)
    assert joblib.load("d.joblib").threshold_ < sure
    assert run("calibrate d.joblib -o d.joblib --contamination auto") == 0
    assert rule() == (None, None, "auto")


def test_calibrate_takes_the_best_f1():
    detector = joblib.load("d.joblib").set_params(normal_label="good", false_alarm_rate=0.1)
    joblib.dump(detector, "d.joblib")
    assert run("calibrate d.joblib test/good --anomalies test/spot -o f1.joblib") == 0
    scores, saved = detector.anomaly_score("test"), joblib.load("f1.joblib")
    assert saved.threshold_ == pytest.approx((scores[:20].max() + scores[20:].min()) / 2)
    assert saved.normal_label == "good"


def test_export(capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert run("export d.joblib -o d.onnx --input-size 24x32") == 0
    X = np.random.default_rng(0).uniform(100, 130, (3, 24, 32)).astype(np.float32)
    scores = onnxruntime.InferenceSession("d.onnx").run(["anomaly_score"], {"X": X})[0]
    np.testing.assert_allclose(scores, joblib.load("d.joblib").anomaly_score(X), rtol=1e-3)
    assert run("export d.joblib -o d.onnx --quantize test --all-normal") == 1
    assert "this detector has none" in capsys.readouterr().err


def test_demo(capsys):
    assert run("demo") == 0
    rows = re.findall(r"(\w+) +(\d\.\d+) +\d+ of 59 .* of 540", capsys.readouterr().out)
    assert [name for name, _ in rows] == [
        "SparseCAEDetector",
        "ACBAutoencoder",
        "MultiHypothesisAE",
    ]
    assert all(float(auc) > 0.9 for _, auc in rows)
    assert "of 599 images flagged" in Path("skad-demo.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("fit train", 2, "--output"),
        ("fit train -o x --image-size big", 2, "such as 128"),
        ("fit train -o x --set sparsity", 2, "NAME=VALUE"),
        ("fit train -o x --n-sigma 2 --contamination 0.1", 2, "not allowed with"),
        ("fit train -o x --set sparsty=1", 1, "'sparsty'"),
        ("fit train -o x --pooling max", 1, "'mean' or 'peak'"),
        ("fit train -o x --false-alarm-rate 0.001", 1, "at least 999"),
        ("fit train -o x --contamination some", 2, "or auto"),
        ("fit train -o x --confidence 0.9", 1, "false_alarm_rate"),
        ("fit train -o x --false-alarm-rate 0.01 --confidence 0.95", 1, "259 more"),
        ("fit train -o x --anomalies train", 1, "in common"),
        ("fit train -o x --anomalies test --false-alarms test/good", 1, "in common"),
        ("fit train -o test/spot/00.png --anomalies test/spot", 1, "also an input"),
        ("fit train -o x --product-by-subfolder", 1, "'train/00.png' does not"),
        ("fit test -o x --product-by-subfolder --false-alarms train", 1, "of --false-alarms"),
        ("calibrate d.joblib -o x --threshold 2 --confidence 0.9", 1, "only with"),
        ("fit nowhere -o x", 1, "No such file or directory: 'nowhere'"),
        ("fit test -o x", 1, "--all-normal"),
        ("fit train -o nowhere/x", 1, "Cannot write 'nowhere/x'"),
        ("fit train -o test", 1, "regular file"),
        ("fit train -o train/00.png", 1, "also an input"),
        ("score train/00.png test -o x", 1, "Cannot load"),
        ("score d.joblib test -o ./d.joblib", 1, "also an input"),
        ("score d.joblib test -o x --report test/good/00.png", 1, "also an input"),
        ("score d.joblib test -o x --report ./x", 1, "same file"),
        ("score d.joblib test -o x --report nowhere/r.html", 1, "Cannot write"),
        ("score d.joblib test -o x --normal train", 1, "subfolder of 'test'"),
        ("calibrate d.joblib test -o x", 1, "--all-normal"),
        ("calibrate d.joblib -o x --anomalies test/spot", 1, "needs a FOLDER"),
        ("calibrate d.joblib test/good -o x --anomalies test", 1, "in common"),
        ("export d.joblib -o d.joblib", 1, "also an input"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(command, status, words, capsys):
    assert run(command) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("skad: error: ")
    assert words in line
    assert sorted(os.listdir()) == ["d.joblib", "test", "train"]


@pytest.mark.parametrize(
    ("saved", "words"), [({}, "not a skad detector"), (skad.CAEDetector(), "not been fitted")]
)
def test_a_file_without_a_fitted_detector(saved, words, capsys):
    joblib.dump(saved, "d.joblib")
    assert run("score d.joblib test -o x") == 1
    assert words in capsys.readouterr().err


def test_ctrl_c_is_quiet_and_keeps_the_old_file(monkeypatch, capsys):
    def interrupt(detector, path):
        Path(path).write_bytes(b"half")
        raise KeyboardInterrupt

    before = Path("d.joblib").read_bytes()
    monkeypatch.setattr(joblib, "dump", interrupt)
    assert run("calibrate d.joblib -o d.joblib") == 130
    assert capsys.readouterr() == ("", "")
    assert Path("d.joblib").read_bytes() == before
    assert sorted(os.listdir()) == ["d.joblib", "test", "train"]


def test_swapped_arguments_are_named(capsys):
    assert run("score test d.joblib -o scores.csv") == 1
    assert "The detector's file comes first" in capsys.readouterr().err


@posix
@pytest.mark.parametrize("name", ["loop.png", "loop"])
def test_a_link_that_points_at_itself_is_one_unreadable_file(name):
    os.symlink(name, f"test/{name}")
    Path("scores.csv").touch()
    assert run("score d.joblib test -o scores.csv") == 3
    assert [row["path"] for row in read_csv() if not row["anomaly_score"]] == [f"test/{name}"]
    assert len(read_csv()) == 25


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_output_keeps_its_mode(mode):
    os.chmod("d.joblib", mode)
    assert run("calibrate d.joblib -o d.joblib") == 0
    assert os.stat("d.joblib").st_mode & 0o777 == mode
    with atomic_path("d.joblib") as scratch:
        assert scratch.stat().st_mode & 0o077 == 0


@posix
def test_a_new_output_gets_the_usual_mode():
    assert run("calibrate d.joblib -o new.joblib") == 0
    Path("usual").touch()
    assert os.stat("new.joblib").st_mode == os.stat("usual").st_mode


@posix
def test_sigterm_leaves_no_scratch_file():
    code = (
        "import signal, joblib; from skad.cli import main\n"
        "joblib.dump = lambda *args: signal.raise_signal(signal.SIGTERM)\n"
        "main(['calibrate', 'd.joblib', '-o', 'd.joblib'])"
    )
    before = Path("d.joblib").read_bytes()
    assert subprocess.run([sys.executable, "-c", code]).returncode == 143
    assert sorted(os.listdir()) == ["d.joblib", "test", "train"]
    assert Path("d.joblib").read_bytes() == before


def test_a_command_leaves_the_sigterm_handler_as_it_was():
    before = signal.getsignal(signal.SIGTERM)
    assert run("calibrate d.joblib -o d.joblib") == 0
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_failed_write_names_the_output(monkeypatch, capsys):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Full(io.BytesIO):
        def write(self, data):
            return fail() if self.tell() > 1000 else super().write(data)

    with pytest.raises(OSError, match=r"No space.*'a\.pt'"), atomic_path("a.pt"):
        torch.save([torch.zeros(1000), torch.zeros(1000)], Full())
    with pytest.raises(FileNotFoundError, match=r"'nowhere/a\.pt'"), atomic_path("nowhere/a.pt"):
        pass
    with pytest.raises(FileNotFoundError, match="'an input'"), atomic_path("a.pt"):
        Path("an input").read_bytes()
    monkeypatch.setattr(joblib, "dump", fail)
    assert run("calibrate d.joblib -o new.joblib") == 1
    assert "No space left on device: 'new.joblib'" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["d.joblib", "test", "train"]


def test_commands_need_no_console(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    Path("test/empty.png").touch()
    commands = ["--help", "fit", "fit nowhere -o x", f"fit train -o new.joblib {QUICK}"]
    assert [run(command) for command in commands] == [0, 2, 1, 0]
    assert run("score new.joblib test -o scores.csv") == 3
    assert len(read_csv()) == 25
