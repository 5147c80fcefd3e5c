"""The `cfx` command. Each subcommand imports its own code, so that `--help` answers at once."""

import argparse
import gc
import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cfxlib import __version__
from cfxlib.course.profiles import PROFILES
from cfxlib.errors import CfxError, refuse_to_overwrite
from cfxlib.methods import FILES, METHODS, default_model, method_settings
from cfxlib.settings import literal
from cfxlib.words import read_lines

PAIRS = {"nargs": 2, "action": "append", "default": [], "metavar": ("NAME", "VALUE")}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cfx", description="Visual counterfactual explanations.")
    parser.add_argument("--version", action="version", version=f"cfxlib {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None]) -> Callable[..., Any]:
        sub = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        return sub.add_argument

    add = command(explain)
    add("photo", nargs="?", help="the photo to explain; without one, a toybird")
    add("--distractors", nargs="+", metavar="FILE_OR_DIR", help="photos of the target class")
    add("--target", metavar="CLASS", help="a name or number; by default, the distractors' class")
    add("--data", metavar="DIR", help="a data set to take the target and distractors from")
    add("--out", type=Path, metavar="DIR", default=Path("explanation"), help="where to write")
    add("--overwrite", action="store_true", help="replace an earlier explanation in that folder")
    _add_method_options(add)

    add = command(evaluate)
    add("--data", default="toybirds", metavar="toybirds|DIR", help="the data set")
    add("--limit", type=int, metavar="N", help="the number of queries; by default, all")
    add("--judge", metavar="MODEL", help="the second classifier, for diffusion methods")
    add("--out", type=Path, metavar="DIR", required=True, help="where to write, or to go on")
    _add_method_options(add)

    add = command(run)
    add("chapter", help="its number, its name or its file")
    add("-p", **PAIRS, help="change a parameter")
    add("--list", action="store_true", help="only list the parameters")
    add("--out", type=Path, metavar="DIR", help="where to write; by default, a new folder in runs/")
    _add_profile_options(add)

    _add_profile_options(command(book))
    command(init)("folder", type=Path, metavar="DIR", help="a new or empty folder")
    return parser


def _add_method_options(add: Callable[..., Any]) -> None:
    methods = ", ".join(METHODS)
    add("--method", default="partswap", metavar="M", help=f"{methods}; by default, partswap")
    add("--model", metavar="M", help="a name or folder; by default resnet50, or resnet18 to paint")
    add("--checkpoint", metavar="FILE", help="your own weights for that model")
    add("--classes", type=Path, metavar="FILE", help="their class names, one to a line")
    add("--split", metavar="LAYER", help="the layer whose output is the grid of cells")
    add("--diffusion", default="toybirds", metavar="M", help="a diffusion model's folder or name")
    add("-s", "--set", **PAIRS, help="change a setting of the method")
    add("--seed", type=int, default=0, metavar="S", help="for queries, distractors and noise")
    add("--device", help="cuda, mps or cpu; by default, the first that is present")


def _add_profile_options(add: Callable[..., Any]) -> None:
    add("--profile", choices=PROFILES, default="demo", help="the data, models and sizes")
    add("--data", metavar="DIR", help="the profile's data set, if you have it already")


def _method_arguments(args: argparse.Namespace) -> dict[str, Any]:
    changes = {name: literal(value) for name, value in args.set}
    method_settings(args.method, **changes)  # a misspelt name is refused before the slow imports
    classes = args.classes and list(filter(None, read_lines(args.classes)))
    from cfxlib.models.loading import load_classifier

    own = {"checkpoint": args.checkpoint, "split": args.split, "device": args.device}
    clf = load_classifier(args.model or default_model(args.method), classes=classes, **own)
    shared = {name: getattr(args, name) for name in ("data", "method", "diffusion", "seed")}
    return {"model": clf, **shared, **changes}


def explain(args: argparse.Namespace) -> None:
    """Show what in a photo would have to change for the model to say another class."""
    refuse_to_overwrite(args.out, () if args.overwrite else FILES)
    for path in filter(None, [args.photo, *(args.distractors or [])]):
        if not Path(path).expanduser().exists():
            raise CfxError(f"{path} does not exist.")
    arguments = _method_arguments(args)
    from cfxlib import explaining

    result = explaining.explain(
        photo=args.photo, distractors=args.distractors, target=args.target, **arguments
    )
    print(
        result, *result.notes, f"See {result.save(args.out, args.overwrite) / FILES[0]}", sep="\n"
    )


def evaluate(args: argparse.Namespace) -> None:
    """Score a method on a data set. A run that was stopped goes on where it was."""
    arguments = _method_arguments(args)
    from cfxlib.evaluation import runs

    finished = runs.evaluate(limit=args.limit, out=args.out, judge=args.judge, **arguments)
    if (finished.folder / "summary.json").exists():  # under torchrun, others may still be at work
        print(json.dumps(finished.summary, indent=2))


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


def init(args: argparse.Namespace) -> None:
    """Lay out your own copy of the course, for `cfx book` and `cfx run`."""
    from cfxlib.course.building import lay_out

    print(f"The course is in {lay_out(args.folder)}. Run `cfx book` there.")


def guarded(work: Callable[[], object]) -> int:
    """Run a command. A problem that the user can mend gets one line and a non-zero status."""
    quiet_libraries()
    try:
        work()
    except (CfxError, OSError, UnicodeError) as error:
        print("cfx:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may not fit the terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    # The imports make a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(200_000)
    return guarded(lambda: args.run(args))


def quiet_libraries() -> None:
    """Keep the hub's retries and other libraries' deprecations out of what a reader sees."""
    for name in ("HF_HUB_VERBOSITY", "TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    logging.getLogger("huggingface_hub").setLevel(os.environ["HF_HUB_VERBOSITY"].upper())
    warnings.filterwarnings(
        "ignore", module="huggingface_hub|diffusers|torchmetrics|pycocotools|tqdm"
    )


if __name__ == "__main__":
    sys.exit(main())
