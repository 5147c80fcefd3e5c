"""A rehearsal of the `paper` profile, on tiny data in the official layouts.

Chapters 5 and 6 are the ones that read ImageNet, Stanford Dogs and a text model, so they always
run. `CFX_REHEARSE=all` runs every chapter, with all of the profile's classifiers that download.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from layouts import write_cub, write_dogs
from pipelines import tiny_pipeline

from cfxlib.course import lab, showing
from cfxlib.course.chapters import Chapter
from cfxlib.course.profiles import PROFILES
from cfxlib.data.toybirds import load_toybirds

IS_FULL = os.environ.get("CFX_REHEARSE") == "all"
PATHS = sorted(Path(__file__).parents[2].glob(f"chapters/{'' if IS_FULL else '0[56]'}*.py"))
BREEDS = {"maltese": "n02085936", "lhasa": "n02098413"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, real_data):
    root, birds = tmp_path_factory.mktemp("paper"), load_toybirds(3, 8 if IS_FULL else 3)
    write_cub(root / "cub", birds)
    write_dogs(root / "dogs", birds)
    (photos := root / "imagenet/ILSVRC/Data/CLS-LOC/val").mkdir(parents=True)
    rows = ["ImageId,PredictionString"]
    for breed in real_data.glob("dog-breeds/*/"):
        for synset in (BREEDS[name] for name in BREEDS if name in breed.name.lower()):
            for path in sorted(breed.iterdir())[:11]:  # which leaves 2 of each as queries
                rows.append(f"ILSVRC2012_val_{len(rows):08},{synset} 1 2 3 4")
                shutil.copy(path, photos / f"{rows[-1].split(',')[0]}.JPEG")
    (root / "imagenet/LOC_val_solution.csv").write_text("\n".join(rows))
    # miniSD has .bin files, and a configuration that states another size than it paints at.
    tiny_pipeline("sd", root).save_pretrained(root / "miniSD", safe_serialization=False)
    return root


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_the_chapter_runs_to_its_end(path, folder, monkeypatch):
    paper = PROFILES["paper"]
    small = {"queries": 2, "paintings": 2, "epochs": 1, "diffusion": str(folder / "miniSD")}
    small["settings"] = paper.settings | {"sam_size": 224, "size": 32, "steps": 2, "max_edits": 2}
    small["models"] = paper.models if IS_FULL else ("resnet18",)
    small["painting_models"] = paper.painting_models[1:] if IS_FULL else ("resnet18",)
    monkeypatch.setitem(PROFILES, "paper", replace(paper, **small))
    monkeypatch.setattr(lab, "runs_folder", lambda: folder / "runs")
    monkeypatch.setattr(showing, "display", lambda data, **_: shown.append(data))
    monkeypatch.chdir(folder)

    names, shown = {}, []
    for cell in Chapter(path).notebook(solved=IS_FULL).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
        if "parameters" in cell.metadata.get("tags", []):
            names |= {"profile": "paper", "data": str(folder), "queries": 2}
    assert names["lab"].data.name.startswith(("CUB", "ImageNet"))
    assert sum("image/png" in data for data in shown if isinstance(data, dict)) >= 3
