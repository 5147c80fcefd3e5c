"""Train a small latent diffusion model on a labelled folder. Run it again to go on."""

import argparse
from dataclasses import asdict, replace

from cfxlib import load_dataset
from cfxlib.console import guarded
from cfxlib.data.toybirds import load_toybirds
from cfxlib.diffusion.training import TOYBIRDS_RECIPE, Recipe, train_diffusion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="toybirds", help="toybirds gives the model in the package")
parser.add_argument("--out", required=True)
parser.add_argument("--autoencoder", help="a diffusers name or folder, or 'none' to train one")
for name in ("size", "autoencoder-steps", "steps", "batch-size", "width"):
    parser.add_argument(f"--{name}", type=int)
parser.add_argument("--device")
args = parser.parse_args()


def main() -> None:
    toy = args.data == "toybirds"
    data = load_toybirds(train=500) if toy else load_dataset(args.data)
    recipe = TOYBIRDS_RECIPE if toy else Recipe()
    given = {name: value for name in asdict(recipe) if (value := getattr(args, name)) is not None}
    if args.autoencoder == "none":
        given["autoencoder"] = None
    print("Saved", train_diffusion(data, args.out, replace(recipe, **given), args.device))


raise SystemExit(guarded(main))
