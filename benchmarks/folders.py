"""Reading from folders: against Pillow on threads, against arrays, and at 100,000 files."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
from PIL import Image

from benchmarks.common import (
    Row,
    data_folder,
    in_new_process,
    peak_megabytes,
    race,
    resumable,
    show,
    timed,
)
from skad import CAEDetector, list_images
from skad.cli import main
from skad.datasets import load_ham10000


def write_jpegs(data: Path, folder: Path, count: int, size: tuple[int, int]) -> list[str]:
    """Skin images at `size`, with sensor noise, so that the files are as heavy as real ones."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    noise = rng.normal(0, 2, (size[1], size[0], 3))
    for at, path in enumerate(load_ham10000(data / "ham10000").X[:count]):
        pixels = np.asarray(Image.open(path).resize(size, Image.BICUBIC)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{at}.jpg", quality=90)
    return list_images(folder)


@resumable
def against_pillow(data: Path) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "normal")
        paths = write_jpegs(data, folder, 600, (600, 450))
        detector = CAEDetector(pooling="mean", max_epochs=20, random_state=0).fit(folder)
        size = detector.image_size_[::-1]

        def read(path: str) -> Image.Image:
            with Image.open(path) as image:
                image.draft("RGB", size)
                return image.convert("RGB").resize(size, Image.BILINEAR)

        def pillow_loop() -> None:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                for start in range(0, len(paths), 64):
                    detector.score_samples(np.stack([*pool.map(read, paths[start : start + 64])]))

        def decode_and_fit() -> None:
            detector.fit(np.stack([Image.open(path).convert("RGB") for path in paths]))

        pairs = {
            "score, against a Pillow loop": (
                5,
                lambda: detector.score_samples(folder),
                pillow_loop,
            ),
            "fit, against decoding and arrays": (1, lambda: detector.fit(folder), decode_and_fit),
        }
        rows = []
        for job, (turns, folder_way, other_way) in pairs.items():
            seconds = race(turns, 1, folder=folder_way, other=other_way)
            rows.append({"job": job, **seconds, "speed-up": seconds["other"] / seconds["folder"]})
        return rows


def score_command(scratch: str, folder: Path) -> Row:
    outputs = ["-o", f"{scratch}/scores.csv", "--report", f"{scratch}/report.html"]
    status, seconds = timed(
        main, ["score", f"{scratch}/detector", str(folder), *outputs, "--quiet"]
    )
    assert status == 0
    kilobytes = Path(scratch, "report.html").stat().st_size / 1000
    return {"s": seconds, "peak MB": peak_megabytes(), "report, kB": kilobytes}


@resumable
def many_files(data: Path, count: int) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        paths = write_jpegs(data, Path(scratch, "normal"), 500, (100, 75))
        joblib.dump(CAEDetector(pooling="mean", max_epochs=2).fit(paths), Path(scratch, "detector"))
        (folder := Path(scratch, "many")).mkdir()
        for at in range(count):
            os.link(paths[at % len(paths)], folder / f"{at}.jpg")
        return {"files": count, **in_new_process(score_command, scratch, folder)}


if __name__ == "__main__":
    data = data_folder(__doc__)
    show("Seconds for 600 JPEGs of 600×450", against_pillow(data), digits=2)
    show("skad score", [many_files(data, count) for count in (10_000, 100_000)], digits=1)
