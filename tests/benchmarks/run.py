"""Time the searches against brute force, and every method through Python and `cfx`.

Writes speed.csv and interfaces.csv in book/results, with `_gpu` in their names on a GPU. Run it
on an otherwise idle Linux machine, with the models downloaded.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch

import cfxlib
from cfxlib.console import quiet_libraries
from cfxlib.data.toybirds import load_toybirds
from cfxlib.device import describe_hardware, pick_device
from cfxlib.evaluation.protocol import make_queries, with_papers_geometry
from cfxlib.evaluation.tables import write_csv
from cfxlib.methods import resolve
from cfxlib.models.labels import matched
from cfxlib.words import counted

RESULTS = Path(__file__).parents[2] / "book/results"
# The child reports its own high-water mark: the kernel's count for it starts at the parent's.
MEASURED = """
import sys
from cfxlib.cli import main
try:
    sys.exit(main())
finally:
    print([line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0])
"""


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fitted(name, data):
    return matched(with_papers_geometry(name), data)[0]


def brute_force(head, query, distractors, target):
    """One edit by the plain head, in the memory layout and batches that suit it best."""
    donors, scores = distractors.flatten(2).mT.flatten(0, 1), []
    pairs = torch.cartesian_prod(torch.arange(49), torch.arange(len(donors))).to(query.device)
    size, layout = (49, torch.channels_last) if query.is_cpu else (1024, torch.contiguous_format)
    for cell, donor in (some.T for some in pairs.split(size)):
        batch = query.expand(len(cell), -1, -1, -1).clone(memory_format=layout)
        batch[torch.arange(len(cell), device=query.device), :, cell // 7, cell % 7] = donors[donor]
        scores.append(head(batch).log_softmax(1)[:, target])
    return int(torch.cat(scores).argmax())


def time_searches(data):
    for name, count, shortlists in (
        ("vgg16", 1, [None]),
        ("resnet50", 1, [None]),
        ("resnet50", 20, [None, 256, 64]),
    ):
        clf = fitted(name, data)
        query = next(q for q in make_queries(clf, data, seed=1) if len(q.pool) >= 20)
        samples = [query.sample, *query.distractors(count)]
        cells = clf.features(torch.stack([sample.view().image for sample in samples]))
        problem = (clf.head, cells[0], cells[1:], query.target)
        brute_force(clf.head, cells[0], cells[1:2], query.target)  # a GPU starts slowly
        repeats = 1 if cells.is_cpu else 5
        plain = seconds(partial(brute_force, *problem), repeats)
        for size in shortlists:
            edit = partial(cfxlib.search_edits, *problem, max_edits=1, shortlist=size)
            ours = seconds(edit, repeats if count > 1 and not size else 5)
            yield {
                "one edit": f"shortlist of {size}" if size else "exact",
                "model": name,
                "distractors": count,
                "seconds": f"{ours:.3g}",
                "brute force": f"{plain:.3g}",
                "times faster": f"{plain / ours:.1f}",
            }


def time_explain(scratch, model, method, photos, **changes):
    """Each interface with an empty cache, then with a full one. Python has its models loaded."""
    photo, *others = photos or [None]
    command = ["explain", "--model", model, "--method", method, "--out", scratch / "out"]
    command += ["--overwrite", *([photo, "--distractors", *others] if photos else [])]
    command += [word for name, value in changes.items() for word in ("-s", name, str(value))]
    peaks = []

    def cfx():
        peaks.append(int(run_cfx(*command).stdout.split()[-1]) / 1e6)

    if resolve(method, {}).takes("diffusion"):
        changes["diffusion"] = cfxlib.load_diffusion()
    clf = cfxlib.load_classifier(model)
    python = partial(cfxlib.explain, clf, photo, others or None, method=method, **changes)
    times = {}
    for name, work in {"cfx": cfx, "Python": python}.items():
        os.environ["CFX_CACHE"] = tempfile.mkdtemp(dir=scratch)
        cold = seconds(work)
        warm = seconds(work, 3 if work is python and cold < 6 else 1)
        times |= {f"{name}, cold": f"{cold:.1f}", f"{name}, warm": f"{warm:.1f}"}
    result = json.loads((scratch / "out/result.json").read_text())
    edits = len(result.get("parts") or result["edits"])
    return {"edits": str(edits or "–"), **times, "peak GB": f"{max(peaks):.1f}"}


def run_cfx(*words):
    return subprocess.run([sys.executable, "-c", MEASURED, *words], check=True, capture_output=True)


def time_interfaces(scratch):
    birds, fresh = load_toybirds(), load_toybirds(0, 201, seed=2)
    saved = {n: fitted(n, birds).save(scratch / n) for n in ("resnet50", "resnet18")}
    chosen = [fresh.test[3], *[bird for bird in fresh.test if bird.label == 4][:200]]
    small = [scratch / f"small{number}.jpg" for number in range(len(chosen))]
    large = [scratch / f"large{number}.jpg" for number in range(21)]
    for bird, path in zip(chosen, small, strict=True):
        bird.draw().photo.save(path, quality=95)
    for bird, path in zip(chosen, large, strict=False):
        bird.draw(512).photo.resize((4900, 4900)).save(path, quality=90)

    def case(method, count, photos=small, about="", **changes):
        given = photos[: 1 + count]
        times = time_explain(
            scratch, saved[resolve(method, {}).default_model], method, given, **changes
        )
        label = counted(count, "distractor") + about if given else "the embedded example"
        return {"method": method, "input": label, **times}

    answer = f"{seconds(partial(run_cfx, '--help'), 5):.2f}"
    yield {
        "method": "–",
        "input": "cfx --help",
        "edits": "–",
        "cfx, cold": "–",
        "cfx, warm": answer,
    }
    for method in ("graft", "partswap"):
        yield case(method, 1)
        yield case(method, 20)
        yield case(method, 20, [large[0], *small[1:]], ", photo of 24 megapixels")
        yield case(method, 20, large, ", all of 24 megapixels")
    yield case("graft", 200)
    for method in ("graft", "dervakos"):  # files carry no attributes, which dervakos needs
        yield case(method, 0, [])
    for method, count in {"goyal": 1, "scout": 1, "vandenhende": 20, "wsae": 20}.items():
        yield case(method, count)
    for method in ("ldce", "cola-dce", "quickpaint"):
        yield case(method, 1)


def publish(name, rows, about):
    lines = []
    for row in rows:
        print(row, flush=True)
        lines.append(row)
    hardware, suffix = describe_hardware(pick_device()), "_gpu" * (pick_device().type != "cpu")
    table = pd.DataFrame(lines).assign(measured=f"{about}, on {hardware}")
    write_csv(table, RESULTS / f"{name}{suffix}.csv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="toybirds", help="whose photos time the single edits")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--search-only", action="store_true", help="leave out `explain`")
    only.add_argument("--explain-only", action="store_true", help="leave out the single edits")
    args = parser.parse_args()
    quiet_libraries()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        if not args.explain_only:
            data = cfxlib.load_dataset(args.data)
            publish("speed", time_searches(data), data.name)
        if not args.search_only:
            publish("interfaces", time_interfaces(Path(folder)), "Toybirds as JPEG files")
