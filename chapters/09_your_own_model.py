# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Your own model: audit it, and mend it
#
# A graft explains one photo. Before you ship a classifier, you need to know more. **What does it
# get wrong, why, and does it cheat?** This chapter audits a model, mends its data, fits it again
# and audits it again. Run it on real photos, or on your own folder and checkpoint:
#
# ```sh
# cfx run 9 -p folder ants-bees
# cfx run 9 -p folder ~/photos/dogs -p model resnet18 -p checkpoint best.pt
# ```
#
# > **Goals**
# >
# > - Load your model with its own preprocessing, and read its audit.
# > - Prove a shortcut by intervention, against a control.
# > - Mend the data, and show that the shortcut is gone.
# >
# > About 15 minutes to read, and one or two to run in the `demo` profile.

# %% tags=["parameters"]
profile = "demo"  # whose photos stand in when you give no folder [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
folder = ""  # your photos, in a folder for each class; or ants-bees, which downloads
model = "resnet18"  # the network: any timm name, or torchvision/NAME
checkpoint = ""  # your weights for it; without them, its last layer is fitted to the folder
resize = 0  # the side of your Resize; 0 keeps the network's usual preprocessing [0..4096]
crop = 224  # the side of your CenterCrop after that Resize [1..4096]
method = "graft"  # how one mistake is explained [graft|partswap|wsae|vandenhende|goyal]
grafts = 4  # how many mistakes the audit grafts, and how many photos of a class it surveys [1..100]

# %% tags=["imports"]
import html
import shutil
import tempfile
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch
from IPython.display import HTML
from torchvision import transforms

import cfxlib
from cfxlib.auditing.scenes import Scenes
from cfxlib.course.exercises import check
from cfxlib.course.lab import Lab
from cfxlib.course.showing import say, show
from cfxlib.data.dataset import HeldSample
from cfxlib.data.tags import tagged_pair
from cfxlib.hashing import digest
from cfxlib.models.labels import known_labels, matched
from cfxlib.models.predicting import predict
from cfxlib.plots.style import sheet

# %% [markdown]
# ## The photos and the model
#
# The library takes a folder for each class, alone or under `train/` and `test/`. If you gave none,
# we write one with three faults in it: a tag on every photo of one class, a test photo in the wrong
# folder, and a test photo that is also a training photo.

# %%
lab, scratch = Lab(profile, data), tempfile.TemporaryDirectory()
root = Path(scratch.name, "photos")
if not folder:
    pair = tagged_pair(lab.data, *lab.data.classes[:2])
    count = lab.profile.audited  # of each class in each split
    for split, samples in (("train", pair.train), ("test", pair.test)):
        for label, name in enumerate(pair.classes):
            (root / split / name).mkdir(parents=True)
            for number, sample in enumerate([s for s in samples if s.label == label][:count]):
                sample.load().photo.save(root / split / name / f"{label}-{number}.png")
    first, second = pair.classes
    shutil.move(root / "test" / first / "0-0.png", root / "test" / second)
    shutil.copy(root / "test" / second / "1-1.png", root / "train" / second / "again.png")

photos = cfxlib.load_dataset(folder or root)
say(str(photos))

# %% [markdown]
# A checkpoint is read as tensors only, and its last layer stays as you trained it. Without one,
# `fit_head` keeps the pretrained network and fits a last layer by logistic regression. `matched`
# gives the outputs the folders' names, if they have none.

# %%
geometry = cfxlib.Geometry(resize, crop) if resize else None
clf = cfxlib.load_classifier(model, checkpoint=checkpoint or None, geometry=geometry)
clf, photos = matched(clf if checkpoint else cfxlib.fit_head(clf, photos), photos)
say(f"The model is {clf}. It sees: {clf.preprocessing}.")

# %% [markdown]
# ## Audit
#
# One call classifies every held-out photo, grafts the mistakes, surveys the most confused classes,
# and tests for shortcuts. On the command line it is `cfx audit`.

# %%
before = cfxlib.audit(clf, photos, grafts=grafts, surveyed=grafts, pairs=1)
kept = Path("runs", f"audit-{digest(clf.key(), before.to_dict())[:8]}")
before.save(kept / "before", overwrite=True)
say(f"The report is in {kept / 'before'}, and here:")

# %% tags=["remove-input"]
page = (kept / "before" / "report.html").read_text("utf-8")
page = html.escape(page.replace("<title>", '<base href="about:srcdoc"><title>', 1))  # for its links
style = "border:1px solid #8888;height:36rem;width:100%"
HTML(f'<div><iframe title="The audit\'s report" style="{style}" srcdoc="{page}"></iframe></div>')

# %% [markdown]
# Check the accuracy against your own figure first. A module does not say how it was fed, and with
# the wrong preprocessing you get a faithful audit of a model that you never trained.
#
# ## One mistake, closely
#
# Given the data, `explain` finds the target and the distractors itself. If the model is wrong on
# the photo, it asks *why not the true class*, and otherwise why not the runner-up. If the graft has
# to bring the very feature that defines the true class, doubt the photo's label.

# %%
labels = torch.tensor(known_labels(clf, photos))
truths = labels[[sample.label for sample in photos.test]]
hardest = photos.test[int(predict(clf, photos.test)[range(len(truths)), truths].argmin())]
result = cfxlib.explain(clf, hardest, data=photos, method=method)
show(result.figure(), f"The hardest of {len(truths)} test photos: {hardest.name}.")

# %% [markdown]
# ## How a shortcut is proved
#
# A **shortcut** is a feature that goes with a class, but is not what defines it. A heat map can
# only hint at one. The proof is an *intervention*: change that feature alone, and count the answers
# that change. Here is the audit's plainest test, after
# [Xiao et al. (2021)](https://arxiv.org/abs/2006.09994). The library's `Scenes` takes photos of two
# classes apart, and we put each object back on another photo's background.


# %%
def scenes_of(samples, pair, most=24):
    """Photos of two of the data's classes, taken apart. `taught` lists each class's numbers."""
    groups = [[sample for sample in samples if sample.label == label][:most] for label in pair]
    return Scenes(clf, tuple(labels[list(pair)].tolist()), groups)


def moved(scenes, side, onto):
    """The objects of one class, each on the background of another photo of the class `onto`."""
    pairs = zip(scenes.taught[side], cycle(scenes.taught[onto][1:] + scenes.taught[onto][:1]))
    return torch.stack(
        [scenes.background(b, {}).lerp(scenes.images[a], scenes.outline(a)) for a, b in pairs]
    )


[gravest, *_] = before.shortcuts or before.to_dict()["tests"]
pair = [labels.tolist().index(clf.class_index(name)) for name in gravest["classes"]]
held_out = scenes_of(photos.test, pair)
crossed, control = moved(held_out, 1, onto=0), moved(held_out, 1, onto=1)

# %% tags=["hide-input"]
own, rival = (photos.classes[label] for label in pair[::-1])
rows = [held_out.images[held_out.taught[1]][:5], control[:5], crossed[:5]]
show(
    sheet(rows, row_names=[own, "on its own class's", f"on {rival}'s"]),
    f"Objects on other photos' backgrounds ({photos.name}).",
)

# %% [markdown]
# Cutting and pasting can confuse a model all by itself. So the same objects on backgrounds of their
# *own* class are the *control*, and only the difference counts.


# %%
def accuracy_on(model, pictures, label):
    return float((model(pictures).argmax(1).cpu() == label).float().mean())


right = [accuracy_on(clf, pictures, labels[pair[1]]) for pictures in (control, crossed)]
say(
    f"The model gets {right[0]:.0%} of the control right, and {right[1]:.0%} of the crossed photos."
)

# %% [markdown]
# ## Mend the data, and fit again
#
# A model takes a shortcut because it works on the training photos. So make it stop working: add
# each training object once more, on a background of the rival class, tags and all. We also drop the
# training copies of test photos. The test photos stay as they are, so that both audits are of the
# same ones. A label in doubt is for you to look at.

# %%
taught, added = scenes_of(photos.train, pair, most=100), []
for side, label in enumerate(pair):
    for picture in moved(taught, side, onto=1 - side):
        name = f"crossed/{len(added)}"
        added.append(HeldSample(name=name, label=label, train=True, get=lambda x=picture: x))

copies = {copy["train"] for copy in before.to_dict()["duplicates"] or []}
samples = [sample for sample in photos.samples if sample.name not in copies]
mended = replace(photos, samples=(*samples, *added))
refitted = cfxlib.fit_head(clf, mended)

# %% tags=["remove-input"]
show(
    sheet([[sample.get() for sample in added[:: -(-len(added) // 6)]]]),
    f"Some of the {len(added)} training photos that were added ({photos.name}).",
)

# %% [markdown]
# ## Audit again

# %%
after = cfxlib.audit(refitted, mended, grafts=0, surveyed=0, pairs=1)
after.save(kept / "after", overwrite=True)
saved = kept / f"model-{digest(refitted.key(), refitted.classes)[:8]}"
if not saved.exists():  # else an earlier run made the very same model
    refitted.save(saved)
still = accuracy_on(refitted, crossed, known_labels(refitted, mended)[pair[1]])
after

# %% tags=["remove-input"]
say(
    f"Shortcuts found: {len(before.shortcuts)} before, and {len(after.shortcuts)} after. On our "
    f"crossed photos the accuracy went from {right[1]:.0%} to {still:.0%}, and on the test photos "
    f"from {before.accuracy:.0%} to {after.accuracy:.0%}. The new model is in {saved}, "
    "which the command line takes as --model."
)

# %% [markdown]
# The test accuracy may well fall. If the test photos hold the shortcut too, it was helping there,
# and the old figure was a promise that new photos would not have kept. But real insects
# are hard to cut out, and rough pastes can cost more than they mend. If the crossed photos got no
# better, keep the first model, and collect real photos that break the link.
#
# ## Bring your own network
#
# Any `torch.nn.Module` from images to class scores will do, with the transform that you validate it
# with. The library runs that transform as it is, and works on a copy of the module. This one ends
# in a softmax, and gives the same answer both ways.

# %% tags=["nbval-check-output"]
nn = torch.nn
layers = [nn.Conv2d(3, 8, 16, 16), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()]
network = nn.Sequential(*layers, nn.Linear(8, len(photos.classes)), nn.Softmax(1))
steps = [transforms.Resize((96, 96)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
validation, photo = transforms.Compose(steps), hardest.load().photo

mine = cfxlib.load_classifier(network, transform=validation, classes=photos.classes)
ours = mine(mine.geometry.image(photo)[None]).softmax(1).cpu()
assert torch.allclose(ours, network(validation(photo)[None]), atol=1e-4)
print(mine.preprocessing)

# %% [markdown]
# [Your own model](../book/reference/models.md) lists the other kinds that are taken.
#
# ## Where it fails
#
# An audit finds what it can intervene on: marks beside the object, and backgrounds. A cue *on* the
# object, such as a ring on a bird's leg, looks to it like a true part, and shows only among the
# survey's pictures. A scan has no background to swap, and the report then says "not tested". And it
# tests the likeliest pairs of classes, on a few dozen photos each. Finding nothing is not a proof.

# %% tags=["nbval-check-output", "remove-cell"]
print("the tag is found:", [found["kind"] for found in before.shortcuts][:1] == ["mark"])
print("so are the label and the copy:", before.mistakes[0]["label_in_doubt"], len(copies) == 1)
print("mending removes the shortcut:", not after.shortcuts, still > right[1])

# %% [markdown]
# ## What to take away
#
# - Accuracy cannot show a shortcut that the test photos share. An intervention can.
# - Every intervention needs a control that has its side effects, and not its cause.
# - Mend the data, not the explanation, and then audit again.
#
# ## Exercises
#
# **1.** Test a suspicion of your own. Write the function that counts what a change does. Does the
# model need colour? Does it mind which way a photo faces?


# %% tags=["starter"]
def changed_answers(model, pictures, change):
    """The share of a batch whose top class is another once `change` is applied to it."""


# %% tags=["check"]
if check(changed_answers):
    changes = {"Grey": transforms.Grayscale(3), "A mirror": transforms.RandomHorizontalFlip(1)}
    for name, change in changes.items():
        share = changed_answers(refitted, held_out.images, change)
        say(f"{name} changes {share:.0%} of the answers.")

# %% [markdown]
# **2.** Break the audit: survey the first model with `partswap`, which favours the object. What
# becomes of the tag?
#
# The [solutions](solutions/09_your_own_model.py) stand apart.
