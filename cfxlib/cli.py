"""The `cfx` command. Each subcommand imports its own code, so that `--help` answers at once."""

import argparse
import gc
import io
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cfxlib import __version__
from cfxlib.console import guarded
from cfxlib.course.profiles import PROFILES
from cfxlib.errors import CfxError
from cfxlib.files import atomic, refuse_to_overwrite
from cfxlib.method_names import AUDIT_FILES, FILES, METHODS
from cfxlib.words import literal

PAIRS = {"nargs": 2, "action": "append", "default": [], "metavar": ("NAME", "VALUE")}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cfx", description="Visual counterfactual explanations.")
    parser.add_argument("--version", action="version", version=f"cfxlib {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    methods = ", ".join(METHODS)

    def command(run: Callable[[argparse.Namespace], None]) -> Callable[..., Any]:
        sub = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)

        def add(*flags: str, help: str, **options: Any) -> None:
            usual = "; by default, %(default)s" * (options.get("default") not in (None, []))
            sub.add_argument(*flags, help=help + usual, **options)

        return add

    add = command(explain)
    add("photo", nargs="?", help="the photo to explain; without one, a toybird")
    add("--distractors", nargs="+", metavar="FILE_OR_DIR", help="photos of the target class")
    add("--target", metavar="CLASS", help="a name or number; by default, the distractors' class")
    add("--data", metavar="DIR", help="a data set to take the target and distractors from")
    add("--out", type=Path, metavar="DIR", default=Path("explanation"), help="where to write")
    add("--overwrite", action="store_true", help="replace an earlier explanation in that folder")
    add("--method", default="graft", metavar="M", help=methods)
    _add_method_options(add)

    add = command(audit)
    add("--data", required=True, metavar="DIR", help="a folder for each class, or ants-bees")
    add("--out", type=Path, metavar="DIR", required=True, help="where to write")
    add("--overwrite", action="store_true", help="replace an earlier audit in that folder")
    add("--grafts", type=int, default=100, metavar="N", help="mistakes that get a picture")
    add("--pairs", type=int, default=3, metavar="N", help="confused pairs to survey and test")
    add("--surveyed", type=int, default=8, metavar="N", help="photos a class in each survey")
    _add_model_options(add)

    add = command(evaluate)
    add("--method", default="partswap", metavar="M", help=methods)
    _add_run_options(add)

    add = command(compare)
    add("--method", nargs="+", action="extend", required=True, metavar="M", help=methods)
    _add_run_options(add)

    add = command(run)
    add("chapter", help="its number, its name or its file")
    add("-p", **PAIRS, help="change a parameter")
    add("--list", action="store_true", help="only list the parameters")
    add("--out", type=Path, metavar="DIR", help="where to write; by default, a new folder in runs/")
    _add_profile_options(add)

    _add_profile_options(command(book))
    command(fetch)("--profile", choices=PROFILES, default="demo", help="whose models to get")
    command(lab)("options", nargs="*", help="for JupyterLab, after --")
    command(init)("folder", type=Path, metavar="DIR", help="a new or empty folder")
    return parser


def _add_model_options(add: Callable[..., Any]) -> None:
    add("--model", metavar="M", help="a name, folder or TorchScript file; by default, a ResNet")
    add("--checkpoint", metavar="FILE", help="your own weights for that model")
    add("--classes", type=Path, metavar="FILE", help="their class names, one to a line or as JSON")
    add("--size", "--resize", nargs="+", metavar="N", help="your Resize: the short side, or H W")
    add("--crop", nargs="+", metavar="N", help="your CenterCrop: a side, or H W")
    add("--interpolation", metavar="KIND", help="of that resize; by default, bilinear")
    add("--mean", nargs="+", metavar="X", help="of your Normalize: 1 or 3 numbers")
    add("--std", nargs="+", metavar="X", help="of your Normalize: 1 or 3 numbers")
    add("--split", metavar="LAYER", help="the layer whose output is a swap's grid of cells")
    add("--seed", type=int, default=0, metavar="S", help="for queries, distractors and noise")
    add("--device", help="cuda, mps or cpu; by default, the first that is present")


def _add_method_options(add: Callable[..., Any]) -> None:
    add("-s", "--set", **PAIRS, help="change a setting of the method")
    add("--diffusion", default="toybirds", metavar="M", help="a diffusion model's folder or name")
    _add_model_options(add)


def _add_run_options(add: Callable[..., Any]) -> None:
    add("--data", default="toybirds", metavar="toybirds|DIR", help="the data set")
    add("--limit", type=int, metavar="N", help="the number of queries; by default, all")
    add("--judge", metavar="MODEL", help="the second classifier; swaps get one only if it is named")
    add("--out", type=Path, metavar="DIR", required=True, help="where to write, or to go on")
    _add_method_options(add)


def _add_profile_options(add: Callable[..., Any]) -> None:
    add("--profile", choices=PROFILES, default="demo", help="the data, models and sizes")
    add("--data", metavar="DIR", help="the profile's data set, if you have it already")


def _numbers(args: argparse.Namespace, name: str, kind: type, counts: tuple[int, int]) -> Any:
    """An option's numbers, typed apart or as `224x224` or `[0.5, 0.5, 0.5]`; one stands alone."""
    if (words := getattr(args, name)) is None:
        return None
    try:
        numbers = tuple(map(kind, re.findall(r"[^\sx×,()\[\]]+", " ".join(words))))
    except ValueError:
        numbers = ()
    if len(numbers) not in counts:
        raise CfxError(f"--{name} takes {counts[0]} or {counts[1]} numbers, not {' '.join(words)}.")
    return numbers if len(numbers) > 1 else numbers[0]


def _model_options(args: argparse.Namespace) -> dict[str, Any]:
    """What `load_classifier` is given besides the model."""
    size, crop = (_numbers(args, name, int, (1, 2)) for name in ("size", "crop"))
    if (crop or args.interpolation or size) and not (isinstance(size, tuple) or (size and crop)):
        raise CfxError(
            "Say --size 224 224 for Resize((224, 224)), or --size 256 --crop 224 for a centre crop."
        )
    own = {name: _numbers(args, name, float, (1, 3)) for name in ("mean", "std")}
    own |= {name: getattr(args, name) for name in ("checkpoint", "classes", "split", "device")}
    from cfxlib import Geometry

    return own | {"geometry": size and Geometry(size, crop, args.interpolation or "bilinear")}


def _method_arguments(args: argparse.Namespace, is_protocol: bool = False) -> dict[str, Any]:
    options = _model_options(args)
    from cfxlib import load_classifier
    from cfxlib.evaluation.protocol import with_papers_geometry
    from cfxlib.methods import resolve_all

    changes = {name: literal(value) for name, value in args.set}
    [method, *_] = resolve_all(args.method, changes).values()  # refused before a model is loaded
    clf: Any = load_classifier(args.model or method.default_model, **options)
    clf = with_papers_geometry(clf, is_asked=True) if is_protocol and not args.size else clf
    names = ("data", "diffusion", "seed", *("limit", "out", "judge") * is_protocol)
    return {"model": clf, **{name: getattr(args, name) for name in names}, **changes}


def explain(args: argparse.Namespace) -> None:
    """Show what in a photo would have to change for the model to say another class."""
    refuse_to_overwrite(args.out, () if args.overwrite else FILES)
    for path in filter(None, [args.photo, *(args.distractors or [])]):
        if not Path(path).expanduser().exists():
            raise CfxError(f"{path} does not exist.")
    arguments = {name: getattr(args, name) for name in ("photo", "distractors", "target", "method")}
    arguments |= _method_arguments(args)
    from cfxlib import explaining

    result = explaining.explain(**arguments)
    figure = result.save(args.out, args.overwrite) / FILES[0]
    print(result.outcome, *result.about, *result.notes, f"See {figure}", sep="\n")


def audit(args: argparse.Namespace) -> None:
    """Report what a model gets wrong, why, and whether it cheats. It goes on after a stop."""
    refuse_to_overwrite(args.out, () if args.overwrite else AUDIT_FILES)
    options = _model_options(args)
    import cfxlib
    from cfxlib.cache import own_share

    clf = cfxlib.load_classifier(args.model or "resnet50", **options)
    sizes = {name: getattr(args, name) for name in ("grafts", "pairs", "surveyed", "seed")}
    found = cfxlib.audit(clf, args.data, **sizes)
    page = found.save(args.out, args.overwrite) / AUDIT_FILES[0]
    if own_share(1):
        print(f"The model is {found.content['model']['description']}.", end=" ")
        print(f"It sees: {clf.preprocessing}.", found, f"See {page}", sep="\n")


def evaluate(args: argparse.Namespace) -> None:
    """Score a method on a data set. A run that was stopped goes on where it was."""
    arguments = _method_arguments(args, is_protocol=True)
    from cfxlib.evaluation import runs

    scored = runs.evaluate(method=args.method, **arguments)
    if scored.is_finished:  # under torchrun, others may still be at work
        print(json.dumps({k: v for k, v in scored.summary.items() if k != "mistakes"}, indent=2))


def compare(args: argparse.Namespace) -> None:
    """Score several methods on the same queries, and print the papers' table."""
    arguments = _method_arguments(args, is_protocol=True)
    from cfxlib import comparing
    from cfxlib.evaluation.tables import write_csv

    table = comparing.compare(methods=args.method, **arguments)
    if all(one.is_finished for one in table.runs.values()):
        with atomic(args.out / "comparison.csv") as draft:
            write_csv(table.reset_index(), draft)
        print(table, f"See {args.out / 'comparison.csv'}", sep="\n")


def run(args: argparse.Namespace) -> None:
    """Run one chapter with other parameters, into a notebook and a page."""
    from cfxlib.course.building import rerun
    from cfxlib.course.chapters import Chapter

    chapter = Chapter.find(args.chapter)
    values = chapter.check({"profile": args.profile, "data": args.data or ""} | dict(args.p))
    print(chapter.describe(values))
    if not args.list:
        print("See", rerun(chapter, values, args.out))


def book(args: argparse.Namespace) -> None:
    """Run the chapters that have changed, and build the book in _build/html."""
    from cfxlib.course.building import build_book

    print("See", build_book(args.profile, args.data or ""))


def fetch(args: argparse.Namespace) -> None:
    """Download the models that the chapters need, and say their size."""
    from cfxlib.course import classroom

    classroom.fetch(args.profile)


def lab(args: argparse.Namespace) -> None:
    """Open the chapters in JupyterLab."""
    from cfxlib.course.classroom import open_lab

    open_lab(args.options)


def init(args: argparse.Namespace) -> None:
    """Lay out your own copy of the course, for `cfx book` and `cfx run`."""
    from cfxlib.course.building import lay_out

    print(f"The course is in {lay_out(args.folder)}. Run `cfx book` there.")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may not fit the terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    # The imports make a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(200_000)
    return guarded(lambda: args.run(args))


if __name__ == "__main__":
    sys.exit(main())
