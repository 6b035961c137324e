"""The commands and their options. To keep help quick, this imports only the standard library."""

import argparse
import ast
import re
from typing import Any, NoReturn

from skad import __version__

MODELS = {
    "sparse": "SparseCAEDetector",
    "acb": "ACBAutoencoder",
    "multi-hypothesis": "MultiHypothesisAE",
    "cae": "CAEDetector",
    "vae": "VAEDetector",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"skad: error: {message} (see '{self.prog} --help')\n")


class _Parameter(argparse.Action):
    """Collects detector parameters in `args.params`, which so holds only those that were given."""

    def __call__(self, parser: Any, args: Any, value: Any, option: str | None = None) -> None:
        name, value = value if self.dest == "set" else (self.dest, value)
        args.params = {**args.params, name: value}


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="skad", description="Find anomalous images with an autoencoder.")
    parser.add_argument("--version", action="version", version=f"skad {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module, add_options, summary in [
        ("fit", "_fit", _fit, "Train a detector on normal images or video."),
        ("score", "_score", _score, "Score images or video, into a CSV file and a report."),
        ("calibrate", "_fit", _calibrate, "Set a detector's threshold again, without training."),
        ("export", "_fit", _export, "Write a detector as an ONNX graph."),
        ("demo", "_demo", _demo, "Try three detectors on scikit-learn's digits, with no download."),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(function=f"skad.cli.{module}:{name}", params={})
        add_options(command)
        command.add_argument("--traceback", action="store_true", help="show errors in full")
    return parser


def _fit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="normal images or videos, or one video")
    _output(parser, "detector.joblib")
    parser.add_argument("--model", choices=MODELS, default="sparse", help="default: sparse")
    _all_normal(parser)
    parser.add_argument(
        "--group-by-subfolder",
        action="store_true",
        help="each subfolder holds normal images of one source, such as a part or a patient: set "
        "the threshold for new sources",
    )
    parser.add_argument(
        "--product-by-subfolder",
        action="store_true",
        help="each subfolder holds normal images of one product: judge each on its own scale",
    )
    parser.add_argument("--anomalies", metavar="BAD", help="also learn from these known anomalies")
    parser.add_argument(
        "--false-alarms",
        metavar="FOLDER",
        help="normal images that were flagged: train on them, but leave them out of the threshold",
    )
    _quiet(parser)
    group = parser.add_argument_group("detector")
    _parameter(group, "--backbone", "a pretrained network: auto, a timm name or a folder", "NAME")
    _parameter(group, "--pooling", "auto (default), or only mean or peak", "{auto,mean,peak}")
    _parameter(group, "--image-size", "what images are resized to", "N|HxW", type=_size)
    _parameter(group, "--roi", "an image that is black where the others do not count", "FILE")
    _parameter(group, "--epochs", "passes over the images", "N", type=int, dest="max_epochs")
    _parameter(group, "--seed", "makes the fit repeatable", "N", type=int, dest="random_state")
    _parameter(group, "--set", "any other parameter; repeatable", "NAME=VALUE", type=_setting)
    _threshold_rules(parser)


def _score(parser: argparse.ArgumentParser) -> None:
    _detector(parser)
    parser.add_argument("inputs", metavar="PATH", nargs="+", help="images, videos or folders")
    _output(parser, "scores.csv")
    parser.add_argument("--report", metavar="FILE", help="also write a report, such as report.html")
    parser.add_argument("--masks", metavar="FOLDER", help="also write each image's defect mask")
    parser.add_argument("--regions", metavar="FILE", help="also write the defects' boxes, as JSON")
    parser.add_argument(
        "--normal", metavar="SUBFOLDER", help="the normal images, to count misses and false alarms"
    )
    _quiet(parser)
    parser.epilog = "The exit status is 3 if some files were unreadable. The rest are still scored."


def _calibrate(parser: argparse.ArgumentParser) -> None:
    _detector(parser)
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        help="normal images or video that were not trained on; default: the stored errors",
    )
    _output(parser, "calibrated.joblib")
    _all_normal(parser)
    _quiet(parser)
    rules = _threshold_rules(parser)
    rules.add_argument(
        "--anomalies", metavar="FOLDER", help="take the best F1 on these and the normal images"
    )
    rules.add_argument("--threshold", metavar="VALUE", type=float, help="flag scores above this")


def _export(parser: argparse.ArgumentParser) -> None:
    _detector(parser)
    _output(parser, "detector.onnx")
    parser.add_argument(
        "--input-size", metavar="N|HxW", type=_size, help="take only this size (default: any)"
    )
    parser.add_argument(
        "--quantize",
        metavar="FOLDER",
        help="run the backbone in int8, set up on these normal images",
    )
    _all_normal(parser)


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--report", metavar="FILE", default="skad-demo.html", help="default: %(default)s"
    )


def _threshold_rules(parser: argparse.ArgumentParser) -> Any:
    """Returns the group of rules, of which only one may be given."""
    group = parser.add_argument_group("threshold")
    _parameter(group, "--tail", "upper (default), or both to flag low errors too", "{upper,both}")
    meaning = "how sure to be that the false-alarm rate is no higher, such as 0.95"
    _parameter(group, "--confidence", meaning, "LEVEL", type=float)
    rules = group.add_mutually_exclusive_group()
    meaning = "the mean normal error plus K standard deviations (default: 1.5)"
    _parameter(rules, "--n-sigma", meaning, "K", type=float)
    meaning = "flag this share of unseen normal images"
    _parameter(rules, "--false-alarm-rate", meaning, "SHARE", type=float)
    meaning = "this share of FOLDER is anomalous; auto if the share is unknown"
    _parameter(rules, "--contamination", meaning, "SHARE|auto", type=_share_or_auto)
    return rules


def _parameter(group: Any, flag: str, meaning: str, metavar: str, **options: Any) -> None:
    group.add_argument(flag, action=_Parameter, help=meaning, metavar=metavar, **options)


def _detector(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "detector", metavar="DETECTOR", help="a joblib file that you trust: loading it can run code"
    )


def _output(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help=f"such as {example}")


def _all_normal(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all-normal", action="store_true", help="all subfolders are normal too")


def _quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress or summary")


def _size(text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?:[x×,]([1-9]\d*))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 128 or 96x128, not {text!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _share_or_auto(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        message = f"expected a share such as 0.05, or auto, not {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name.replace("-", "_"), ast.literal_eval(value)
    except ValueError, SyntaxError, TypeError:
        return name.replace("-", "_"), value
