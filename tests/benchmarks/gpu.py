"""Run the CUDA tests and the benchmarks of the search and the sampler with no network.

The classifier and the diffusion model are the package's. Every model from the hub is stood in for
by its architecture with random weights, which takes the same operators and the same time.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import save_file

from cfxlib.device import pick_device
from cfxlib.evaluation.realism import INCEPTION
from cfxlib.models.architectures import DEFAULT_WEIGHTS
from cfxlib.models.parts import DINO, PATCH
from cfxlib.models.segmenter import Segmenter

HERE, REVISION = Path(__file__).parent, "0" * 40


def stand_ins():
    for name in [*map(".".join, DEFAULT_WEIGHTS.items()), "vgg16_bn.tv_in1k", INCEPTION]:
        # A residual block that starts at zero would leave the exact scorer nothing to do.
        options = {"zero_init_last": False} if name.startswith("resnet") else {}
        yield f"timm/{name}", timm.create_model(name, **options)
    small = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=PATCH)
    yield DINO, transformers.Dinov2Model(small)
    yield Segmenter().weights, transformers.SamModel(transformers.SamConfig())


def put_in_cache(cache, name, model):
    root = cache / f"models--{name.replace('/', '--')}"
    (files := root / "snapshots" / REVISION).mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(REVISION)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    save_file(state, files / "model.safetensors", {"format": "pt"})
    if hasattr(model, "config"):
        model.config.save_pretrained(files)


if __name__ == "__main__":
    if pick_device().type != "cuda" and "CFX_DEVICE" not in os.environ:
        sys.exit("There is no CUDA GPU here. CFX_DEVICE=cpu rehearses the tests.")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name, model in stand_ins():
            put_in_cache(Path(folder, "hub"), name, model)
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": f"{folder}/hub", "CFX_CACHE": folder}
        commands = [["-m", "pytest", HERE.parent / "test_cuda.py", *sys.argv[1:]]]
        if pick_device().type == "cuda":
            commands += [[HERE / "run.py", "--search-only"], [HERE / "gpu_samplers.py"]]
        for command in commands:
            if subprocess.run([sys.executable, *command], env=os.environ | offline).returncode:
                sys.exit(1)
