"""The rows of each stored table, as `cfxlib.compare` takes them, and what the scripts share."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from cfxlib.concepts.tracing import Concepts
from cfxlib.data.toybirds import Toybird
from cfxlib.evaluation.metrics import true_parts

Rows = dict[str, tuple[str, dict[str, Any]]]

TENTHS = [n / 10 for n in range(1, 11)]
WS = {"mask": "sam", "weighted_map": True}
ADDED: dict[str, dict[str, Any]] = {
    "": {},
    " + WS without mask + AES": {"weighted_map": True, "sequence": True},
    " + WS": WS,
    " + WS + AES": WS | {"sequence": True},
}

TABLES: dict[str, Rows] = {
    "methods": {
        name: (name, {})
        for name in ("goyal", "vandenhende", "scout", "dervakos", "wsae", "partswap")
    },
    "ablation": {
        method + added: (method, changes)
        for method in ("goyal", "vandenhende")
        for added, changes in ADDED.items()
    },
    "losses": {
        "neither": ("wsae", {"similarity": "none", "sequence": False}),
        "similarity": ("wsae", {"sequence": False}),
        "selection": ("wsae", {"similarity": "none"}),
        "both": ("wsae", {}),
        "both, Eq. 8 as written": ("wsae", {"selection": False}),
    },
    "distractor_side": {
        "all cells": ("wsae", {"distractor_mask": False}),
        "mask": ("wsae", {}),
        "weighted map": ("wsae", {"distractor_map": True}),
        "map and sequence": ("wsae", {"distractor_sequence": True}),
    },
    "readings": {
        "wsae, as written": ("wsae", {}),
        "wsae, map scaled to a peak of 1": ("wsae", {"scaled": True}),
        "wsae, distractor cells 30% covered": ("wsae", {"distractor_cover": 0.3}),
        "wsae, pairs filtered by cosine": ("wsae", {"filter_by": "cosine"}),
        "dervakos, the whole class": ("dervakos", {}),
        "dervakos, 20 photos": ("dervakos", {"max_distractors": 20}),
    },
    "masks": {
        "SAM, keypoint prompts": ("wsae", {}),
        "SAM, no annotations": ("wsae", {"mask": "sam-auto"}),
        "true masks": ("wsae", {"mask": "true"}),
    },
    "sweep_t": {f"{t}": ("wsae", {"t": t, "u": 1.0}) for t in TENTHS},
    "sweep_u": {f"{u}": ("wsae", {"u": u, "t": 1.0}) for u in TENTHS},
    "partswap": {
        "partswap": ("partswap", {}),
        "no reward for finishing": ("partswap", {"finish": 0.0}),
        "no salience": ("partswap", {"salience": 0.0}),
        "cosine in place of matches": ("partswap", {"similarity": "dino", "temperature": 0.1}),
        "weight 0": ("partswap", {"weight": 0.0}),
        "weight 0.25": ("partswap", {"weight": 0.25}),
        "weight 1": ("partswap", {"weight": 1.0}),
    },
    "shortlist": {
        f"{method}, {kind}": (method, {"shortlist": size})
        for method in ("vandenhende", "wsae", "partswap")
        for kind, size in (("exact", 0), ("shortlist of 64", 64), ("shortlist of 256", 256))
    },
    "painting": {
        "ldce": ("ldce", {}),
        "cola-dce": ("cola-dce", {}),
        "cola-dce, random concepts": ("cola-dce", {"concepts": "random"}),
        "quickpaint": ("quickpaint", {}),
    },
    "layers": {
        "layer4.1.conv1, the paper's": ("cola-dce", {}),
        "layer3": ("cola-dce", {"layer": "layer3"}),
    },
    "targets": {
        f"{method}, {kind}": (method, {"targets": kind})
        for method, kinds in (
            ("ldce", ("wordnet", "activation", "attribution")),
            ("cola-dce", ("attribution",)),
        )
        for kind in kinds
    },
    "concepts": {
        **{f"{k}, spatial": ("cola-dce", {"k": k}) for k in (2, 20, 200)},
        "20, no spatial mask": ("cola-dce", {"spatial": 0.0}),
        "20, random": ("cola-dce", {"concepts": "random"}),
    },
    "samplers": {
        "cola-dce, paper": ("cola-dce", {"sampler": "paper"}),
        "cola-dce, fast": ("cola-dce", {}),
        "quickpaint": ("quickpaint", {}),
    },
}

GRAFT_TABLES: dict[str, Rows] = {
    "graft": {name: (name, {}) for name in ("graft", "partswap")},
    "families": {name: (name, {}) for name in ("graft", "partswap")} | TABLES["painting"],
}


PLACED = "first concept in a true part"


def peaks_in_true_part(concepts: Concepts, channel: int, bird: Toybird, target: int) -> bool:
    _, heat = concepts.where(channel)
    parts = true_parts(bird, target, concepts.clf.geometry)
    return any(part.flatten()[heat.argmax()] for part in parts)


def command(script: str, args: Namespace) -> str:
    """A script's call, with its folders left as placeholders."""
    words = ["python", f"data_scripts/{Path(script).name}", args.table, "--model", args.model]
    words += ["--limit", str(args.limit)]
    for name in ("data", "diffusion"):
        given = getattr(args, name)
        if given != "toybirds":
            words += [f"--{name}", name.upper() if Path(given).is_dir() else given]
    if (shortlist := getattr(args, "shortlist", None)) is not None:
        words += ["--shortlist", str(shortlist)]
    return shlex.join(words)
