# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Beyond the papers: no annotations, less waiting, and the truth
#
# WSAE-Net needs keypoints and a segmenter, and most of its edits still pair unlike parts. LDCE
# needs hundreds of steps. Neither paper can say whether an explanation is *right*. **Can we do
# better on all three counts?** This chapter builds two methods of our own, and ends by using a swap
# to catch a classifier that cheats.
#
# ```{admonition} Goals
# - Match parts across photos with no annotation at all.
# - Make both families fast, and check what the speed costs.
# - Score explanations against the known truth, and sum many into one picture.
#
# About 25 minutes to read, and one or two to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 0  # which of the surest queries the pictures follow [0..100]
tag_size = 56  # the width of the planted tag, in pixels [10..60]

# %% tags=["imports"]
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pandas as pd
import seaborn as sns
import torch
from IPython.display import HTML
from torch.nn.functional import avg_pool2d, normalize

import cfxlib
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, counted, say, show, show_results, value
from cfxlib.course.tables import stored
from cfxlib.data.tags import tagged
from cfxlib.models.parts import objectness, patch_features
from cfxlib.plots.style import overlay, sheet, styled_figure
from cfxlib.plots.swaps import swap_player

# %%
lab = Lab(profile, data, seed, queries)
clf, query = lab.clf, lab.examples[example]
result = lab.explain(query, "partswap")
made = result.details

# %% tags=["remove-input"]
show(result.figure(), f"partswap, which reads no annotation ({lab.about}).")

# %% [markdown]
# This explanation was found from the photos alone: no keypoints, no masks and no segmenter.
#
# ## partswap: parts that choose each other
#
# Chapter 4's cosine rewards cells that are *alike*, and nothing is more alike than two patches of
# sky or of plain feathers. What we want is *correspondence*: this patch is that patch's best match,
# and the other way round. Let $c_{pq}$ be the cosine of DINOv2 patches $p$ and $q$, on a finer grid
# of 3 × 3 patches to a cell. A softmax in each direction makes a soft mutual nearest neighbour:
#
# $$
# m_{ij} = \sum_{p \in i} \sum_{q \in j} o_p\, o_q\;
# \operatorname{softmax}_p(c_{pq} / \tau)\, \operatorname{softmax}_q(c_{pq} / \tau)
# $$ (match)
#
# An eye has one counterpart and scores near 1. A feather has fifty and scores near 0. The factor
# $o$ is DINOv2's own guess of where the object is, found by sorting a photo's patches into two
# clusters. The search's bonus is $\lambda \log m_{ij}$, plus a smaller reward for cells that draw
# DINOv2's attention, its *salience*. An edit that finishes the flip earns a little more.

# %% tags=["nbval-check-output"]
s, images = SimpleNamespace(**result.settings), [made.query, *made.distractors]
patches, attention = patch_features(images, clf.device, side=21)  # (photos, 384, 21, 21)
unit, o = normalize(patches.flatten(2), dim=1), objectness(patches, attention).flatten(1)
c = unit[0].T @ unit[1:] / s.temperature  # (distractors, 441, 441)
mutual = c.softmax(1) * c.softmax(2) * o[0, :, None] * o[1:, None]
match = mutual.view(-1, 7, 3, 7, 3, 7, 3, 7, 3).sum((2, 4, 6, 8)).view(-1, 49, 49)
match = match.transpose(0, 1).flatten(1)  # (49, 49 x distractors)
drawn = avg_pool2d(attention, 3).flatten(1).log()
bonus = s.weight * ((match + 1e-3).log() + s.salience * (drawn[0, :, None] + drawn[1:].flatten()))

cells = torch.stack(list(clf.cached_features(images)))
problem = (clf.head, cells[0], cells[1:], query.target)
found = cfxlib.search_edits(*problem, bonus=bonus, finish=s.finish, shortlist=s.shortlist)
assert found.edits == made.search.edits
print("flipped:", found.flipped, "- edits:", len(found.edits))

# %% tags=["hide-input"]
steps = {
    "photo": images[0],
    "object": overlay(images[0], o[0]),
    "salience": overlay(images[0], drawn[0].exp()),
    "best match": overlay(images[0], match.amax(1)),
}
show(
    sheet([list(steps.values())], list(steps)),
    f"What DINOv2 alone knows of a photo; brighter is more ({lab.data.name}).",
)

# %% [markdown]
# The search is drawn to the cells that are bright in the last two maps. Step through its edits.

# %%
HTML(swap_player(made, clf.classes))

# %% [markdown]
# A method can always buy a higher Same-KP with more edits, so the fair picture shows both. The
# settings were chosen on training photos; these results are for test photos.

# %% tags=["hide-input"]
birds = stored("methods", data="CUB, 20 species", model="resnet50").query("row != 'scout'")
ablation = stored("partswap")
points = birds.pivot(index="row", columns="metric", values="value").reset_index()
path = ablation[ablation["row"].str.match("weight|partswap")]
path = path.pivot(index="row", columns="metric", values="value").sort_values("edits")
figure = styled_figure(8, 3.4)
ax = figure.subplots()
ax.plot(
    path["edits"],
    path["same_kp"],
    ":",
    c="grey",
    label=f"partswap, weight 0 to 1 (n = {ablation['n'][0]})",
)
sns.scatterplot(points, x="edits", y="same_kp", hue="row", style="row", s=90, ax=ax)
ax.set(xlabel="edits", ylabel="Same-KP", ylim=0)
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
show(figure, f"The top left is best (20 species of CUB, ResNet-50, n = {birds['n'].iloc[0]}).")

# %% tags=["remove-input"]
metrics = ["flip_rate", "near_kp", "same_kp", "edits"]
show_results(ablation, metrics, "partswap with one thing changed (20 species of CUB, ResNet-50).")
say("In the figure: " + contrast(birds, "same_kp", "wsae", "partswap"))
say("In the table: " + contrast(ablation, "same_kp", "partswap", "cosine in place of matches"))

# %% [markdown]
# The mutual matches do the work. If salience and the reward for finishing help, it is by too
# little for this sample to show.
#
# ## A shortlist for any head
#
# Near the current grid, the head is roughly linear. With $G_i$ the gradient of the target's log
# odds at cell $i$, swapping in $f(I')_j$ gains about $G_i \cdot (f(I')_j - f(I)_i)$. One backward
# pass and one matrix product estimate that for every pair. Only the best 64 then go through the
# real head, which also confirms the flip. So a shortlist can lengthen an explanation, but never
# report a false one.

# %%
exact = cfxlib.search_edits(*problem, bonus=bonus, finish=s.finish)
say(
    f"The exact search scored {exact.candidates:,} pairs for {counted(len(exact.edits), 'edit')}, "
    f"and the shortlist {found.candidates:,} for {len(found.edits)}."
)

# %% tags=["remove-input"]
metrics = ["flip_rate", "same_kp", "edits", "candidates", "seconds"]
show_results(stored("shortlist"), metrics, "20 species of CUB, ResNet-50, 20 distractors.")

# %% [markdown]
# Compare each method's rows. The shortlist scores a small share of the pairs for nearly the same
# explanations, and a longer one comes closer still. The
# [results page](../book/reference/results.md) has its speed against brute force.

# %% [markdown]
# ## A fast sampler
#
# `ldce` and `cola-dce` take shortcuts that only save time. The push is still the classifier's, and
# `sampler="paper"` takes none of them:
#
# - They take far fewer steps, and start by **inversion**: running DDIM backwards finds the noise
#   that gives this very photo, where fresh noise would forget it.
# - The gradient skips the denoiser, and goes through a small decoder that was *distilled* from the
#   large one: trained to give the same pictures.
# - Only the *change* is added to the original, so that the autoencoder blurs no fine detail.
#
# ## quickpaint: let the denoiser paint
#
# Chapter 5's pictures flip the classifier, but often fail to convince a judge. `quickpaint`, our
# own guidance rule, gives up the papers' principle to mend that:
#
# - It moves each guess a little before the classifier sees it (`jitter`). An adversarial pattern
#   stops working when it is shifted by a few pixels, and a red crown does not.
# - It changes only the object.
# - It weights the push by the length of $\Delta$ at each position (`focus`), and leans it towards
#   $\Delta$'s direction (`lean`). That say fades as the steps go on, and the consensus filter
#   opens, so that the last steps are the classifier's alone.
#
# A model of real photos gets more steps, and less say, since it knows its classes less well.

# %% tags=["remove-input"]
samplers = stored("samplers")
metrics = ["flip_rate", "judge_rate", "l1", "seconds"]
show_results(samplers, metrics, "One after the other on one core (toybirds, ResNet-18).")
slow, fast = (value(samplers, f"cola-dce, {kind}", "seconds") for kind in ("paper", "fast"))
painted = stored("painting", data="toybirds")
say(f"The shortcuts make CoLa-DCE {slow / fast:.0f} times faster.")
say("On many more toybirds: " + contrast(painted, "judge_rate", "ldce", "quickpaint"))

# %% [markdown]
# Be careful about whom to credit. A judge is easier to convince when the denoiser, which knows what
# the target looks like, has a say. But then the picture tells you about two models, not one. That
# is why `quickpaint` names no concepts as its cause.

# %% [markdown]
# ## Against the truth
#
# For a real bird nobody knows the right counterfactual. A toybird can simply be drawn again as the
# other species, in the same pose. This section and the next use toybirds in every profile.

# %%
toy, toy_painting = Lab("demo", "", seed, queries), Lab("demo", "", seed, queries, "diffusion")

# %% tags=["hide-input"]
bird, other = toy.examples[example].sample, toy.examples[example].target
now, then = bird.view().image, bird.as_species(other).view().image
show(
    sheet(
        [[now, then, overlay(now, (then - now).abs().mean(0))]],
        [
            toy.data.classes[bird.label],
            toy.data.classes[other],
            ", ".join(bird.differing_parts(other)),
        ],
    ),
    "A toybird, its true counterfactual, and the parts that differ.",
)

# %% [markdown]
# That puts both families on one scale: the share of the pixel change that lies in the parts that
# truly differ, and the share of those parts that changed visibly. For swaps we also ask what no
# swap paper reports: if the *pixels* are pasted, not the cells, does the whole network flip?

# %%
swaps = toy.compare(["goyal", "partswap"])
paintings = toy_painting.compare(["ldce", "cola-dce", "quickpaint"])

# %% tags=["hide-input"]
metrics = ["flip_rate", "truth_share", "truth_found", "pixel_flip_rate"]
show_results(
    pd.concat([swaps.lines, paintings.lines]),
    metrics,
    "This run (toybirds).",
)

# %% tags=["remove-input"]
pasted = stored("graft", row="partswap")
larger = pd.concat([pasted[pasted["data"] == "toybirds"], painted])
on_birds = value(pasted[pasted["data"] != "toybirds"], "partswap", "saved file flips")
show_results(larger, metrics, "Stored results (toybirds, ResNet-18).")
say(
    f"On real birds, pasting the pixels of a partswap explanation flips the network "
    f"{on_birds:.0%} of the time. A cell sees beyond its own "
    "square, so read a swap as a pointer to a region, not as a photo that would flip the model."
)

# %% [markdown]
# In the stored results, much of every method's change lies outside the true parts. Cells are
# squares and parts are not, and a painted change spills over its edges. Chapter 8 does better.
#
# ## From one photo to a class: catching a shortcut
#
# One explanation is an anecdote. `cfxlib.survey` explains many photos of a class and sums their
# edits on one of them. To test it, we plant a **shortcut**: a tag in the corner of every photo of
# one jay, and of no photo of its look-alike.


# %%
jays = toy.data.subset([toy.data.classes.index(name) for name in ("Scarlet Jay", "Azure Jay")])
with_tag = partial(tagged, size=tag_size)
scarlet, azure = ([b for b in jays.test if b.label == label][:10] for label in (0, 1))


def audit(training_photos):
    model = cfxlib.fit_head(toy.clf, replace(jays, samples=tuple(training_photos)))
    found = cfxlib.survey(model, [with_tag(bird) for bird in scarlet], azure)
    fooled = model(torch.stack([with_tag(bird).view().image for bird in azure])).argmax(1) == 0
    return found, float(found.heat[:2, :2].sum()), float(fooled.float().mean())


before = audit(with_tag(bird) if bird.label == 0 else bird for bird in jays.train)
show(before[0].figure(), "The survey of a model that was fitted with the shortcut (toybirds).")

# %% [markdown]
# Now mend the data, so that half of each species has the tag, and fit again.

# %%
after = audit(with_tag(bird) if n % 4 < 2 else bird for n, bird in enumerate(jays.train))
show(after[0].figure(), "The same photos, after refitting on mended data (toybirds).")

# %% tags=["remove-input"]
say(
    f"The tag's corner took {before[1]:.0%} of the effect before mending, and {after[1]:.0%} "
    f"after. A direct test agrees: the tag alone made {before[2]:.0%} of the Azure Jays pass for "
    f"Scarlet before, and {after[2]:.0%} after."
)

# %% tags=["nbval-check-output", "remove-cell"]
print("partswap pairs like parts:", swaps.same_kp_gain["partswap"] > 0.2)
print("the tag is caught, and mended:", before[1] > 0.3, after[1] < before[1] / 2)

# %% [markdown]
# ## What to take away
#
# - Mutual matches find corresponding parts where cosines find merely similar ones.
# - A gradient can choose what to score, as long as the real head has the last word.
# - Swapped cells are not pasted pixels, and a painted flip needs a judge. Check, where you can.
#
# ## Exercises
#
# **1.** Break the audit: survey the cheating model with `partswap`. Why is it not the default
# there?

# %% tags=["solution"]
cheat = cfxlib.fit_head(
    toy.clf, replace(jays, samples=tuple(with_tag(b) if b.label == 0 else b for b in jays.train))
)
blind = cfxlib.survey(cheat, [with_tag(bird) for bird in scarlet[:4]], azure, "partswap")
say(
    f"The corner now takes {blind.heat[:2, :2].sum():.0%}. partswap favours parts that both photos "
    "have, and the tag has no counterpart. A pleasing explanation can hide a bad model."
)

# %% [markdown]
# **2.** How short can the shortlist be?

# %% tags=["solution"]
for size in (1, 4, 16, 64):
    short = cfxlib.search_edits(*problem, bonus=bonus, finish=s.finish, shortlist=size)
    print(f"{size:>2} pairs an edit: {counted(len(short.edits), 'edit')}")
