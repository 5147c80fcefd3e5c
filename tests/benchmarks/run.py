"""Time the searches against brute force, and every method through Python and `cfx`.

Writes book/results/speed.csv. Run it on an otherwise idle machine, with the models downloaded.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import cfxlib
from cfxlib.cli import quiet_libraries
from cfxlib.data.toybirds import load_toybirds
from cfxlib.device import describe_hardware
from cfxlib.diffusion.settings import DIFFUSION_METHODS
from cfxlib.evaluation.pairs import make_queries
from cfxlib.methods import METHODS
from cfxlib.models.fitting import classifier_for

OUT = Path(__file__).parents[2] / "book/results/speed.csv"
CFX = [sys.executable, "-m", "cfxlib.cli"]
# The child reports its own high-water mark: the kernel's count for it starts at the parent's.
MEASURED = """
import runpy, sys
sys.argv = sys.argv[1:]
try:
    runpy.run_module("cfxlib.cli", run_name="__main__")
finally:
    print([line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0])
"""
lines = []


def report(part, case, result):
    lines.append({"part": part, "case": case, "result": result})
    print(part, "|", case, "|", result, flush=True)


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def brute_force(head, query, distractors, target):
    """One edit by the plain head, in the memory layout and batches that suit it best."""
    scores = []
    for cell in range(49):
        for donors in distractors.flatten(2):
            batch = query.permute(1, 2, 0).repeat(49, 1, 1, 1).permute(0, 3, 1, 2)
            batch[:, :, cell // 7, cell % 7] = donors.T
            scores.append(head(batch).log_softmax(1)[:, target])
    return int(torch.cat(scores).argmax())


def time_search(data, name):
    clf = classifier_for(name, data)
    query = next(q for q in make_queries(clf, data, seed=1) if len(q.pool) >= 20)
    cells = clf.features(
        torch.stack([s.view().image for s in [query.sample, *query.distractors(20)]])
    )

    def edit(count, **options):
        problem = (clf.head, cells[0], cells[1 : 1 + count], query.target)
        return lambda: cfxlib.search_edits(*problem, max_edits=1, **options)

    plain = seconds(lambda: brute_force(clf.head, cells[0], cells[1:2], query.target))
    exact = seconds(edit(1), 3)
    report(
        "one edit",
        f"{name}, exact, 1 distractor",
        f"{exact:.2f} s, {plain / exact:.1f}x brute force",
    )
    if name == "resnet50":
        plain = seconds(lambda: brute_force(clf.head, cells[0], cells[1:], query.target))
        for kind, work, repeats in (
            ("exact", edit(20), 1),
            ("shortlist", edit(20, shortlist=64), 5),
        ):
            ours = seconds(work, repeats)
            report(
                "one edit",
                f"{name}, {kind}, 20 distractors",
                f"{ours:.2f} s, {plain / ours:,.1f}x brute force",
            )


def time_explain(case, clf, model, photo, others, method, scratch, **changes):
    """`cfx` with an empty cache and with a full one, then Python with the model loaded."""
    os.environ["CFX_CACHE"] = tempfile.mkdtemp(dir=scratch)
    command = [
        "cfx",
        "explain",
        photo,
        "--distractors",
        *others,
        "--model",
        model,
        "--method",
        method,
    ]
    command += ["--out", scratch / "out", "--overwrite"]
    command += [word for name, value in changes.items() for word in ("-s", name, str(value))]
    peaks = []

    def run():
        done = subprocess.run(
            [sys.executable, "-c", MEASURED, *command], check=True, capture_output=True
        )
        peaks.append(int(done.stdout.split()[-1]) / 1e6)

    cold, warm = seconds(run), seconds(run)
    edits = len(json.loads((scratch / "out/result.json").read_text())["edits"])
    options = {"diffusion": cfxlib.load_diffusion()} if method in DIFFUSION_METHODS else changes
    python = seconds(
        lambda: cfxlib.explain(clf, photo, others, method=method, **options), 1 + 2 * (warm < 8)
    )
    result = f"cfx cold {cold:.1f} s, warm {warm:.1f} s; Python {python:.2f} s; {max(peaks):.1f} GB"
    report("explain", case + f" ({edits} edits)" * bool(edits), result)


def time_interfaces(scratch):
    birds, fresh = load_toybirds(), load_toybirds(0, 201, seed=2)
    classifiers = {name: classifier_for(name, birds) for name in ("resnet50", "resnet18")}
    folders = {name: clf.save(scratch / name) for name, clf in classifiers.items()}
    chosen = [fresh.test[3], *[bird for bird in fresh.test if bird.label == 4][:200]]
    small = [scratch / f"small{number}.jpg" for number in range(len(chosen))]
    large = [scratch / f"large{number}.jpg" for number in range(21)]
    for bird, path in zip(chosen, small, strict=True):
        bird.draw().photo.save(path, quality=95)
    for bird, path in zip(chosen, large, strict=False):
        bird.draw(512).photo.resize((4900, 4900)).save(path, quality=90)

    def case(label, photos, method, name="resnet50", **changes):
        arguments = (classifiers[name], folders[name], photos[0], photos[1:], method, scratch)
        time_explain(label, *arguments, **changes)

    report(
        "start-up",
        "cfx --help",
        f"{seconds(lambda: subprocess.run([*CFX, '--help'], capture_output=True), 5):.2f} s",
    )
    for method in METHODS:
        if method in DIFFUSION_METHODS:
            case(f"{method}, resnet18", small[:2], method, "resnet18")
        elif method == "dervakos":  # files carry no attributes, so this one is timed from samples
            explain = partial(
                cfxlib.explain, classifiers["resnet50"], chosen[0], chosen[1:21], None, method
            )
            report("explain", "dervakos, 20 distractors", f"Python {seconds(explain, 3):.2f} s")
        else:
            count = 1 if method in ("goyal", "scout") else 20
            case(f"{method}, {count} distractor{'s' * (count > 1)}", small[: 1 + count], method)
    case("partswap, 1 distractor", small[:2], "partswap")
    case("partswap, 200 distractors", small, "partswap", max_distractors=200)
    case("partswap, 20 distractors of 24 megapixels", large, "partswap")
    case(
        "goyal, one exact edit, 20 distractors",
        small[:21],
        "goyal",
        max_distractors=20,
        max_edits=1,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="toybirds", help="whose photos time the single edits")
    parser.add_argument("--search-only", action="store_true", help="leave out `explain`")
    args = parser.parse_args()
    quiet_libraries()
    data = cfxlib.load_dataset(args.data)
    report("method", "hardware", describe_hardware(cfxlib.load_classifier("resnet18").device))
    report("method", "photos for one edit", data.name)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name in ("resnet50", "vgg16"):
            time_search(data, name)
        if not args.search_only:
            time_interfaces(Path(folder))
    with OUT.open("w", newline="") as file:
        writer = csv.DictWriter(file, lines[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)
