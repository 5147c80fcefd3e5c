"""Fill the cache with SAM's masks for a data set, so that later runs do not wait for them."""

import argparse

import numpy as np

from cfxlib import load_dataset
from cfxlib.cache import progress
from cfxlib.console import guarded
from cfxlib.device import pick_device
from cfxlib.models.segmenter import Segmenter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="toybirds")
parser.add_argument("--weights", default=Segmenter.weights, help="a hub name or SAM checkpoint")
parser.add_argument("--size", type=int, default=Segmenter.size, help="SAM's input, in pixels")
parser.add_argument("--no-keypoints", action="store_true", help="find the prompts in the image")
parser.add_argument("--device")
args = parser.parse_args()


def main() -> None:
    segmenter, device, overlaps = Segmenter(args.weights, args.size), pick_device(args.device), []
    samples = load_dataset(args.data).test
    for sample in progress(samples, "segmenting"):
        view = sample.view()
        [mask] = segmenter.masks([view], device, keypoints=not args.no_keypoints)
        if view.mask is not None:
            overlaps.append(float((mask & view.mask).sum() / (mask | view.mask).sum().clamp(min=1)))
    print(f"Cached the masks of {len(samples)} test photos.")
    if overlaps:
        print(f"Mean IoU with the {len(overlaps)} true masks: {np.mean(overlaps):.3f}")


raise SystemExit(guarded(main))
