"""Getting a class started: the models beforehand, and JupyterLab on the chapters."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from cfxlib.course.chapters import course_root
from cfxlib.course.profiles import PROFILES
from cfxlib.files import write_json
from cfxlib.models.hub import fetching

WEIGHTS = ["config.json", "preprocessor_config.json", "model.safetensors"]
WEIGHTS += ["diffusion_pytorch_model.safetensors"]


def fetch(profile: str) -> None:
    """Download a profile's models, and print the size of each and of all."""
    from huggingface_hub import snapshot_download

    total, diffusion = 0, PROFILES[profile].diffusion
    for name in [*PROFILES[profile].downloads, *[diffusion] * ("/" in diffusion)]:
        with fetching(name):
            if name == diffusion:
                from diffusers import DiffusionPipeline

                folder = DiffusionPipeline.download(name)
            else:
                folder = snapshot_download(name, allow_patterns=WEIGHTS)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        total += size
        print(f"{size / 1e6:7,.0f} MB  {name}", flush=True)
    print(f"{total / 1e6:7,.0f} MB  in all. The {profile} profile has its models.")


def open_lab(options: Sequence[str]) -> None:
    """Run JupyterLab in the course, with settings of its own that open chapters as notebooks."""
    root = course_root()
    settings = root / "_build" / "lab"
    viewers = settings / "@jupyterlab" / "docmanager-extension" / "plugin.jupyterlab-settings"
    if not viewers.exists():
        write_json(viewers, {"defaultViewers": {"python": "Jupytext Notebook"}})
    first = "--LabApp.default_url=/lab/tree/chapters/01_baseline.py"
    environment = os.environ | {"JUPYTERLAB_SETTINGS_DIR": str(settings)}
    command = [sys.executable, "-m", "jupyterlab", first, *options]
    sys.exit(subprocess.run(command, cwd=root, env=environment).returncode)
