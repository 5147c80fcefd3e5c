# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Your own model, and your own photos
#
# You have a folder of photos and a classifier that sometimes gets them wrong. **What is it
# confusing, and why?** This chapter goes from the folder to a fitted model, its mistakes and their
# explanations. Run it on your own folder with
#
# ```sh
# cfx run 9 -p folder ~/photos/dogs
# ```
#
# ```{admonition} Goals
# - Fit a classifier to a folder for each class, in seconds.
# - Explain a mistake, and a whole pair of classes.
# - Bring any PyTorch module with its own transform, and a method of your own.
#
# About 10 minutes to read, and under a minute to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # whose photos stand in when you give no folder [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
folder = ""  # your photos, in a folder for each class
model = "resnet18"  # the pretrained network to start from: any timm name
method = "graft"  # how to explain [graft|partswap|wsae|vandenhende|goyal]

# %% [markdown]
# ## A folder for each class
#
# If you gave no folder, we write one from the profile's data. The library reads photos as people
# really keep them: any common format, turned by a phone, among hidden files.

# %% tags=["imports"]
import tempfile
from pathlib import Path

import seaborn as sns
import torch
from torchvision import transforms

import cfxlib
from cfxlib.course.lab import Lab
from cfxlib.course.showing import say, show, show_results
from cfxlib.evaluation.protocol import confusion
from cfxlib.models.predicting import predict
from cfxlib.plots.style import sheet, styled_figure

# %% tags=["nbval-check-output"]
lab, scratch = Lab(profile, data), tempfile.TemporaryDirectory()
root = Path(folder or Path(scratch.name, "photos"))
if not folder:
    for number, sample in enumerate(lab.data.subset([3, 4, 5]).test):
        name = root / lab.data.classes[3 + sample.label] / f"{number:03}.png"
        name.parent.mkdir(parents=True, exist_ok=True)
        sample.load().photo.save(name)

photos = cfxlib.load_dataset(root)
print(photos)

# %%
firsts = list({sample.label: sample for sample in photos.train}.values())[:6]
show(
    sheet([[s.view().image for s in firsts]], [photos.classes[s.label] for s in firsts]),
    f"One photo of each of {len(firsts)} classes, cropped as the model will see it.",
)

# %% [markdown]
# The folder is split in halves at random. To choose the split yourself, put the class folders
# under `train/` and `test/`.
#
# ## Fit, and look at the confusions
#
# `fit_head` keeps the pretrained network and fits its last layer, by logistic regression.

# %% tags=["nbval-check-output"]
clf = cfxlib.fit_head(cfxlib.load_classifier(model), photos)
counts = confusion(clf, photos)
print(clf)

# %% tags=["hide-input"]
figure = styled_figure(4 + len(counts) / 2, 2.5 + len(counts) / 2)
names = {"xticklabels": photos.classes, "yticklabels": photos.classes}
ax = sns.heatmap(
    counts, annot=True, fmt="d", cmap="Blues", cbar=False, ax=figure.subplots(), **names
)
ax.set(xlabel="the model says", ylabel="the folder says")
ax.tick_params("x", labelrotation=90)
ax.tick_params("y", labelrotation=0)
show(figure, f"Confusions on {len(photos.test)} test photos. Mistakes lie off the diagonal.")
say(f"The model gets {counts.trace() / counts.sum():.0%} of them right.")

# %% [markdown]
# ## Explain a mistake
#
# Given the folder, `explain` finds the target and the distractors itself. If the model is wrong on
# the photo, it asks *why not the true class*. Otherwise it asks why not the runner-up. We take the
# photo whose true class the model believes least.

# %%
beliefs = predict(clf, photos.test)
truths = torch.tensor([sample.label for sample in photos.test])
hardest = photos.test[int(beliefs[range(len(truths)), truths].argmin())]
result = cfxlib.explain(clf, hardest.path, data=photos, method=method)
show(result.figure(), f"The hardest of {len(truths)} test photos: {hardest.name}.")
say(" ".join([result.outcome, *result.about, *result.notes]))

# %% [markdown]
# ## Explain a pair of classes
#
# A survey sums the explanations of many photos. If its bright spot is not on the object, suspect a
# shortcut, as in chapter 7. The two strips show what the first edit of each photo exchanged.

# %%
rivals = (counts + counts.T + 1).fill_diagonal_(0)
pair = divmod(int(rivals.argmax()), len(rivals))
first, second = ([s.path for s in photos.train if s.label == label][:10] for label in pair)
show(cfxlib.survey(clf, first, second).figure(), "The most confused pair of classes, surveyed.")

# %% [markdown]
# ## Keep it
#
# A saved classifier is a folder of safetensors and JSON. The command line takes it as `--model`:
#
# ```sh
# cfx explain photo.jpg --model my-model --data ~/photos/dogs --out why
# ```

# %%
again = cfxlib.load_classifier(clf.save(Path(scratch.name, "my-model")))
image = hardest.view(clf.geometry).image[None]
assert torch.allclose(again(image), clf(image), atol=1e-4)

# %% [markdown]
# ## Bring your own network
#
# Any `torch.nn.Module` from images to class scores will do, with the transform that you validate it
# with. The library runs that transform as it is, and works on a copy of the module, so yours keeps
# its mode, device, gradients and hooks. This one ends in a softmax, and has a skip connection.


# %% tags=["nbval-check-output"]
class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = torch.nn.Conv2d(3, 64, kernel_size=16, stride=16)
        self.mix = torch.nn.Conv2d(64, 64, kernel_size=3, padding=1)
        self.classify = torch.nn.Linear(64, len(photos.classes))

    def forward(self, images):
        grid = self.patches(images).relu()
        return self.classify((grid + self.mix(grid).relu()).amax((2, 3))).softmax(1)


torch.manual_seed(0)
network = Mine()
steps = [transforms.Resize((96, 96)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
validation = transforms.Compose(steps)
mine = cfxlib.load_classifier(network, transform=validation, classes=photos.classes)

photo = hardest.load().photo
theirs = network(validation(photo)[None])
assert torch.allclose(mine(mine.geometry.image(photo)[None]).softmax(1).cpu(), theirs, atol=1e-4)
print(mine.preprocessing)

# %% [markdown]
# For a timm or torchvision architecture, its name and your checkpoint are enough. A checkpoint is
# read as tensors only, and never run as code. Its last layer is never fitted again. On the command
# line, `--size`, `--crop`, `--mean` and `--std` give your preprocessing.
#
# ```python
# cfxlib.load_classifier("convnext_tiny", checkpoint="best.pt", classes=["cat", "dog"])
# cfxlib.load_classifier("torchvision/efficientnet_b0", checkpoint="best.pt", classes=names)
# ```
#
# ## Bring your own method
#
# A method is a function from the classifier, the photo, its distractors and the target to a
# picture. This one fades to a distractor until the class flips. The library checks the saved
# picture itself, so a method cannot claim a flip that is not there.


# %%
def fade(clf, photo, distractors, target):
    steps = torch.stack([photo.lerp(distractors[0], share) for share in torch.linspace(0, 1, 9)])
    is_flipped = clf(steps).argmax(1) == target
    return steps[int(is_flipped.int().argmax())]


table = cfxlib.compare(photos, [fade, "graft"], clf, limit=4, judge=False, out=lab.runs)
show_results(
    table, ["flip_rate", "area", "l1"], "A double exposure flips too, but points at nothing."
)

# %% [markdown]
# ## Where it fails
#
# A swap is only meaningful if *all* of the network's answer passes through the cells. The library
# checks this, and refuses a layer that has a path around it.

# %%
try:
    cfxlib.load_classifier(network, transform=validation, split="mix")
except cfxlib.CfxError as error:
    say(str(error))

# %% [markdown]
# A module does not say how it was fed. Without its transform, you will get a faithful explanation
# of a model that you never trained. So `explain` states the preprocessing and, given data, the
# accuracy: compare it with your own figure first.

# %% tags=["nbval-check-output", "remove-cell"]
print("better than chance:", bool(counts.trace() > 1.5 * counts.sum() / len(counts)))
print("the hardest photo flips:", result.flipped)
print("a graft changes far less than a fade:", table.area["graft"] < table.area["fade"] / 3)

# %% [markdown]
# ## What to take away
#
# - `fit_head`, `explain` and `survey` need nothing but a folder for each class.
# - Start from the confusions, explain the worst, then survey the pair.
# - [Choosing a method](../book/choosing.md) says what to try next.
#
# ## Exercises
#
# **1.** `Mine` has random weights. Fit its last layer and explain it. Does a flip say that the
# model is any good?

# %% tags=["solution"]
fitted = cfxlib.fit_head(mine, photos)
accuracy = confusion(fitted, photos).trace() / len(photos.test)
found = cfxlib.explain(fitted, data=photos, method="goyal")
say(
    f"{found.outcome} Its accuracy is {accuracy:.0%}. Any "
    "model can be explained, however good or bad it is."
)

# %% [markdown]
# **2.** Break it: ask for the class that the model already sees.

# %% tags=["solution"]
try:
    cfxlib.explain(clf, hardest.path, data=photos, target=result.source.upper())
except cfxlib.CfxError as error:
    say(str(error))
