"""What all benchmarks share: the data folder, resuming, timing and printing."""

import argparse
import functools
import itertools
import json
import multiprocessing
import resource
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
from joblib import Parallel, delayed

from skad._atomic import atomic_path

RESULTS = Path(__file__).with_name("results")
SEEDS = (0, 1, 2)
Row = dict[str, Any]


def data_folder(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="holds ham10000/, mnist/, mvtec/ and adbench/")
    return parser.parse_args().data


def resumable(measure: Callable[..., Any]) -> Callable[..., Any]:
    """Keep each result in `results/`, so that a stopped run goes on. Delete it to start afresh."""
    folder = RESULTS / Path(measure.__code__.co_filename).stem

    @functools.wraps(measure)
    def resumed(*args: Any) -> Any:
        name = "_".join([measure.__name__, *(str(a) for a in args if not isinstance(a, Path))])
        path = folder / f"{name.replace('/', '-')}.json"
        if not path.exists():
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                result = measure(*args)
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as scratch:
                scratch.write_text(json.dumps(result, default=float))
            print(name, file=sys.stderr, flush=True)
        return json.loads(path.read_text())

    return resumed


def each(measure: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """`measure` of every combination of `arguments`, on all cores. Not for timing."""
    return Parallel(n_jobs=-1)(delayed(measure)(*one) for one in itertools.product(*arguments))


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def race(turns: int, calls: int, **runners: Callable[[], Any]) -> dict[str, float]:
    """Each runner's median seconds a call. They take turns, after a warm-up, to share any drift."""
    times = [
        {name: timeit.timeit(run, number=calls) / calls for name, run in runners.items()}
        for _ in range(turns + 1)
    ]
    return pd.DataFrame(times[1:]).median().to_dict()


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, `getrusage` starts from the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """For measuring peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def show(title: str, rows: list[Row], by: list[str] | None = None, digits: int = 3) -> None:
    """Print a Markdown table; with `by`, of the mean ± standard deviation in each group."""
    table = pd.DataFrame(rows)
    if by:
        groups = table.groupby(by, sort=False)
        mean, std = (t.map(f"{{:.{digits}f}}".format) for t in (groups.mean(), groups.std()))
        table = (mean + " ± " + std).replace(" ± nan", "", regex=True).reset_index()
    print(f"\n{title}\n\n{table.to_markdown(index=False, floatfmt=f'.{digits}f')}", flush=True)
