# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # CoLa-DCE: paint the change, concept by concept
#
# A swap points at regions, but its result is a collage that no one could photograph. **Can we see
# the same bird, in the same pose, as the other species, and know which of the classifier's
# concepts changed?** LDCE {cite:p}`farid2023` paints such a picture with a diffusion model.
# CoLa-DCE {cite:p}`motzkus2025` limits the painting to a few concepts, and shows them.
#
# ```{admonition} Goals
# - Steer a diffusion model with a classifier's gradient, and filter that gradient by consensus.
# - Choose a target that is near the photo, as the classifier sees it.
# - Confine the change to $k$ concepts, and test whether they really cause it.
#
# About 25 minutes to read, and one or two to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 0  # which of the surest queries the pictures follow [0..100]
k = 20  # the number of concepts that may change [1..512]

# %% tags=["imports"]
from itertools import pairwise

import torch
from IPython.display import HTML

import cfxlib
from cfxlib.concepts.channels import concept_layer, layer_gradient, watching
from cfxlib.concepts.relevance import References
from cfxlib.course.lab import Lab
from cfxlib.course.showing import contrast, curves, say, show, show_results, value
from cfxlib.course.tables import stored
from cfxlib.diffusion.ldce import suited_angle
from cfxlib.diffusion.sampler import seeded_noise, timesteps
from cfxlib.diffusion.targets import choose_target
from cfxlib.evaluation.protocol import Query
from cfxlib.models.labels import known_labels
from cfxlib.models.predicting import predict
from cfxlib.plots.diffusion import difference, painting_figure, painting_player
from cfxlib.plots.style import sheet
from cfxlib.words import short

# %%
lab = Lab(profile, data, seed, queries, family="diffusion")
clf, model, query = lab.clf, lab.painter, lab.examples[example]
result = lab.explain(query, "cola-dce", k=k)
photo, target, concepts = result.original.image, query.target, result.details.concepts
references = References(clf, lab.data.train)

# %% tags=["remove-input"]
show(
    painting_figure(clf, photo, result.image, target, concepts, references),
    f"A counterfactual and its first concepts, after the paper's Figures 1 and 2 ({lab.about}).",
)

# %% [markdown]
# The top row is the explanation. Each row under it is one **concept**: a channel of a late layer of
# the classifier. The bar says how much of the change in the classifier's mind that concept carried,
# the map says where it grew or faded, and the strip shows what it responds to in other photos. The
# rest of the chapter builds this figure.
#
# ## Diffusion in brief
#
# A *latent* diffusion model has two parts {cite:p}`rombach2022`. An autoencoder squeezes a photo
# into a small grid $z_0$, the **latent**, and back. A **denoiser** is trained to look at a noised
# latent and guess the noise $\epsilon$ that was added:
#
# $$
# z_t = \sqrt{\bar\alpha_t}\, z_0 + \sqrt{1 - \bar\alpha_t}\, \epsilon
# $$ (noising)
#
# The share of signal $\bar\alpha_t$ falls from 1 to 0 as the time $t$ grows. Given a guess of
# $\epsilon$, {eq}`noising` can be solved for a guess of the clean $z_0$, and then written again for
# a slightly earlier time. That is one step of the DDIM sampler {cite:p}`song2021`. Many steps turn
# pure noise into a picture. The denoiser can be told a class, or left without one.


# %%
def ddim_step(latents, noise, now, then):
    """From the signal `now` to the signal `then`, given a guess of the noise."""
    clean = (latents - (1 - now) ** 0.5 * noise) / now**0.5
    return then**0.5 * clean + (1 - then) ** 0.5 * noise


def generate(labels, steps=15):
    wanted, no_class = (model.conditions(model.classes, c) for c in (labels, [None] * len(labels)))
    shape = (len(labels), *model.encode(photo[None]).shape[1:])
    latents = seeded_noise(shape, seed).to(model.device)
    for now, then in pairwise(timesteps(model, 0.004, steps)):
        free = model.noise(latents, now, no_class)
        noise = free + 3 * (model.noise(latents, now, wanted) - free)  # the class, made louder
        latents = ddim_step(latents, noise, model.signal(now), model.signal(then))
    return model.decode(latents)


# %% tags=["hide-input"]
if names := model.classes[:12]:  # a model that takes prompts has no list of classes
    show(
        sheet(generate(range(len(names))).split(6), names),
        f"One unselected sample a class, from pure noise ({lab.data.name}, {model.size} pixels). "
        "This is a small model that trains on a CPU.",
    )

# %% [markdown]
# ## LDCE: let the classifier steer
#
# LDCE noises the photo part of the way, and denoises it while the classifier pushes. The danger is
# that a classifier's gradient is mostly *adversarial*: it points to faint patterns that fool this
# one network and mean nothing. So LDCE asks for a second opinion. The denoiser's guess with the
# target class, minus its guess with none, is its own direction towards the target:
#
# $$
# \Delta = \epsilon_c - \epsilon_u
# $$
#
# At each position of the latent, the **consensus filter** keeps the classifier's push only if it
# is within an angle $\gamma$ of $\Delta$. Call what is left $u$. With $g_d$ the gradient of the
# distance to the original, the sampler steps with
#
# $$
# \hat\epsilon = \epsilon_u + s\, \lVert\Delta\rVert
# \Big(\lambda_c \frac{u}{\lVert u \rVert} + \lambda_d \frac{g_d}{\lVert g_d \rVert}\Big)
# $$ (ldce)
#
# $\Delta$ gates and scales the push, but is never added: the change is the classifier's.
#
# `cfxlib.guide` runs the DDIM loop from a noised photo. At each step it asks a **guidance rule**
# what to add to $\epsilon_u$, and hands it $\Delta$ and its guess of the finished picture. So LDCE
# is two small functions and a rule.


# %%
def consensus(push, delta):
    """The paper's 45° is for 3 channels; with more, a wider angle lets as much through."""
    angles = torch.cosine_similarity(push, delta, eps=1e-20).clamp(-1, 1).acos().rad2deg()
    return push * (angles <= suited_angle(push.shape[1]))


def guidance(step, score, s=3, lambda_c=7, lambda_d=0.3):
    """What to add to the noise so that `score` rises. Noise is taken away, hence the minus."""
    u = consensus(-step.gradient(score), step.delta)
    g_d = step.gradient((step.guess - step.photo).abs().sum())
    u, g_d = (vector / vector.norm().clamp(min=1e-30) for vector in (u, g_d))
    return s * step.delta.norm() * (lambda_c * u + lambda_d * g_d)


def my_ldce(clf, photo, distractors, target, *, diffusion, steps=20, size=None):
    def rule(step):
        return guidance(step, step.log_odds(step.guess))

    return cfxlib.guide(clf, photo, target, rule, diffusion=diffusion, steps=steps, size=size)


# %% [markdown]
# The paper takes 191 steps. `guide` takes shortcuts that save time, which chapter 7 lists, and its
# few steps must each push harder: $\lambda_c$ is 7 here, and 2.3 in the paper. The target's log
# odds stand in for its log probability, since the two gradients differ only in length. Two steps
# are enough to check our method against the library's.


# %% tags=["nbval-check-output"]
def agrees(mine, name, **settings):
    angle = suited_angle(model.denoiser.config.in_channels)
    usual = {"sampler": "fast", "angle": angle, "distance_weight": 0.3}
    ours = lab.explain(query, mine, steps=2, **settings)
    theirs = lab.explain(query, name, steps=2, **usual, **settings)
    return bool((ours.image - theirs.image).abs().mean() < 0.1 * (ours.image - photo).abs().mean())


print("the same picture as the library's:", agrees(my_ldce, "ldce"))

# %% [markdown]
# The slider shows the sampler's guesses on the way to the opening picture, each beside what has
# changed so far.

# %% tags=["remove-input"]
HTML(painting_player(clf, photo, result.details, target))

# %% [markdown]
# ## Local targets
#
# Which class should the photo become? LDCE draws one of its four nearest classes in the WordNet
# taxonomy (for data without WordNet ids, we draw from the class's family). CoLa-DCE asks the
# classifier instead. It describes each photo by one number a channel, and finds the **near miss**:
# the nearest reference photo that is classified differently. The numbers are either the channels'
# activations or their *relevance*: the share of the predicted score that layer-wise relevance
# propagation, LRP {cite:p}`bach2015`, traces back to each.

# %%
for kind in ("wordnet", "activation", "attribution"):
    chosen = choose_target(kind, clf, photo, references, lab.data, seed)
    print(f"{kind:>12}: {short(clf.classes[query.source])} -> {short(clf.classes[chosen])}")

# %% [markdown]
# The three need not agree, and chapter 6 measures them. `cfxlib.explain` gives `cola-dce` the near
# miss by relevance when it has data and no target. This chapter keeps the targets of the swap
# chapters, so that both families answer the same questions.
#
# ## Concepts, and their places
#
# Take the gradient of the target's score at the concept layer, once, on the original photo. Sum it
# over space, and keep the $k$ channels with the largest absolute sums. The **spatial mask** also
# drops the positions at which a channel's gradient is under 0.4 of its peak. During sampling, only
# the gradient that passes this mask $\theta$ goes on towards the image:
#
# $$
# g_c = \Big(\theta \circ \frac{\partial \log p(c' \mid x)}{\partial A}\Big)
# \frac{\partial A}{\partial x}
# $$ (concepts)


# %% tags=["nbval-check-output"]
def concept_mask(slope, k, at_random, seed):
    """Theta, from the gradient (C, h, w) at the layer."""
    strength = seeded_noise([len(slope)], seed) if at_random else slope.sum((1, 2)).abs()
    theta = slope.abs() >= 0.4 * slope.abs().amax((1, 2), keepdim=True)
    theta[strength.argsort(descending=True)[k:]] = False
    return theta


def my_cola_dce(
    clf, photo, distractors, target, *, diffusion, seed, k=20, at_random=False, steps=20, size=None
):
    layer = concept_layer(clf)
    theta = concept_mask(layer_gradient(clf, photo, target, layer), k, at_random, seed)

    def rule(step):
        with watching(clf.network, layer) as seen:  # seen[0] is A
            score = step.log_odds(step.guess)
        [at_layer] = torch.autograd.grad(score, seen[0])
        return guidance(step, (theta * at_layer * seen[0]).sum())  # its gradient is g_c

    return cfxlib.guide(clf, photo, target, rule, diffusion=diffusion, steps=steps, size=size)


print("concepts are read at", concept_layer(clf))
print("the same picture as the library's:", agrees(my_cola_dce, "cola-dce", k=k))

# %% [markdown]
# The last gradient starts from the layer's own tensor. Zeroing the gradient with a hook would not
# do in a ResNet, where most of it flows *around* the layer through the skip connection.
#
# ## Do the concepts cause the change?
#
# A figure that names concepts claims that they are the cause. Test that with a control: the same
# method, through $k$ channels drawn at random. If those flip as many photos, the names mean
# nothing. The table also asks a **judge**, a second classifier that never guides. A flip that only
# the guiding classifier believes may be adversarial noise.

# %%
rows = {
    "LDCE": my_ldce,
    "CoLa-DCE": (my_cola_dce, {"k": k}),
    "random concepts": (my_cola_dce, {"k": k, "at_random": True}),
}
table = lab.compare(rows, fid=False)

# %% tags=["remove-input"]
metrics = ["flip_rate", "confidence", "judge_rate", "l1"]
show_results(table, metrics, f"This chapter's functions, with k = {k} ({lab.about}).")
say(contrast(table, "confidence", "random concepts", "CoLa-DCE"))

# %% [markdown]
# *Confidence* is the target's mean probability in the end. A second test looks inside the network.
# Run it on the *original* photo, but copy the $k$ channels' activations in from the counterfactual.
# The share of the gain in the target's log odds that comes back is what those concepts **carried**.
# Copying one channel at a time gives the bars of the opening figure. They need not add up to the
# whole, since the layers after it are not linear. `cfxlib.trace_concepts` measures both, for any
# two pictures.

# %%
unnamed = cfxlib.trace_concepts(clf, photo, result.image, target, k)
shared = set(unnamed.channels.tolist()) & set(concepts.channels.tolist())
say(
    f"CoLa-DCE's {k} concepts carried {concepts.carried:.0%} of the gain. Asked afterwards, with "
    f"only the two pictures to go by, the library names {len(shared)} of them again."
)

# %% [markdown]
# A few photos cannot settle a rate, so here are the library's methods on many, with $k = 20$.
# `quickpaint` is chapter 7's method, which names no concepts. Settings were chosen with the first
# judge in view, and never with the second, a ResNet-50 with a fitted last layer.

# %% tags=["remove-input"]
larger = stored("painting", data="toybirds")
metrics = ["flip_rate", "carried", "judge_rate", "second judge agrees", "l1", "truth_share"]
show_results(
    larger,
    metrics,
    "Stored results (toybirds, ResNet-18). L1 is the mean change of a pixel. The true parts are "
    "those in which the two species differ.",
)
say(contrast(larger, "flip_rate", "cola-dce", "cola-dce, random concepts"))
real = stored("families").query("row.str.startswith('cola-dce')")
show_results(real, metrics[:3], "The same control on real birds (20 species of CUB, ResNet-50).")

# %% [markdown]
# ## How many concepts?
#
# Fewer concepts are easier to read, but leave the classifier less to push with. The paper's Figure
# 4 shows pictures as $k$ grows.

# %% tags=["hide-input"]
sizes = sorted({1, k, 200})
grown = [result if n == k else lab.explain(query, "cola-dce", k=n) for n in sizes]
titles = [f"k = {n}: {one.probability:.0%}" for n, one in zip(sizes, grown, strict=True)]
show(
    sheet([[photo, *(one.image for one in grown)]], ["original", *titles]),
    f"More concepts, and the probability of {short(result.target)} ({lab.about}).",
)

# %% [markdown]
# Its Figure 3a plots $k$ against the *flip ratio*, the share of photos that reach the target, and
# against FID, a distance between edited and unedited photos that chapter 6 explains. On ImageNet,
# with spatial masks, the paper's flip ratio climbs from 0.74 to 0.90 as $k$ goes from 10 to 200,
# and its FID from 43.3 to 45.0.

# %% tags=["remove-input"]
counts = stored("concepts", data="toybirds")
sweep, n = counts[counts["row"].str.endswith(", spatial")], counts["n"].iloc[0]
show(
    curves(sweep, ["flip_rate", "carried", "fid"], "concepts k", log=True),
    f"Stored results with spatial masks (toybirds, ResNet-18, n = {n}). The bands on the first "
    "two panels are 95% intervals.",
)
metrics = ["flip_rate", "carried", "judge_rate", "l1", "truth_share", "fid"]
show_results(counts, metrics, "The same runs, by k, with the mask left out and with the control.")
say(contrast(counts, "flip_rate", "2, spatial", "200, spatial"))

# %% [markdown]
# ## Where the change goes
#
# The paper's Figure 5 compares difference maps, and finds that concepts, and then their spatial
# masks, make the change more local. These three have one brightness scale.

# %% tags=["hide-input"]
variants = {
    "ldce": lab.explain(query, "ldce"),
    "cola-dce, no spatial mask": lab.explain(query, "cola-dce", k=k, spatial=0),
    "cola-dce": result,
}
images = [one.image for one in variants.values()]
show(
    sheet([images, [difference(photo, image) for image in images]], list(variants)),
    f"Counterfactuals, over their difference maps ({lab.about}).",
)
say("In the stored results: " + contrast(larger, "truth_share", "ldce", "cola-dce"))

# %% [markdown]
# Do not expect much of the masks here. {eq}`ldce` gives the push the same length whatever was
# masked, and each position of the concept layer sees most of the photo.
#
# ## A mistake, explained
#
# When the classifier is wrong, make the *true* class the target. The counterfactual then shows
# what the model was missing, as in the paper's Figure 6.

# %% tags=["hide-input"]
labels, tests = known_labels(clf, lab.data), lab.data.test
beliefs = predict(clf, tests)
truths = torch.tensor([labels[sample.label] for sample in tests])
worst_first = beliefs[range(len(tests)), truths].argsort()
index = worst_first[(beliefs.argmax(1) != truths).sum() // 2]  # the median mistake
said, truth = int(beliefs[index].argmax()), int(truths[index])
mended = lab.explain(Query(tests[index], said, truth, [], seed), "cola-dce", k=k)
show(
    painting_figure(
        clf, mended.original.image, mended.image, truth, mended.details.concepts, references, 2
    ),
    f"A typical mistake in {len(tests)} test photos: it is a {mended.target} ({lab.about}).",
)

# %% [markdown]
# ## Where it fails
#
# That the concepts cause the flip does not make the picture true. The push is the classifier's, so
# it uses whatever the classifier answers to: a tint on the belly, a leaf, a blur in the background.
# Colours change readily. Shapes, such as a beak or a tail, often come out as a smudge.

# %% tags=["remove-input"]
say(
    f"On the stored toybirds cola-dce flips {value(larger, 'cola-dce', 'flip_rate'):.1%}, but the "
    f"judge sees the target in {value(larger, 'cola-dce', 'judge_rate'):.0%}. The first concept's "
    "map peaks in a part that truly differs in "
    f"{value(larger, 'cola-dce', 'first concept in a true part'):.0%}."
)

# %% [markdown]
# A small diffusion model also cannot paint what it has not learnt. The one that the `photos`
# profile trains on a CPU paints smears on real birds, not feathers. Read its pictures as a map of
# what sways the classifier.

# %% tags=["nbval-check-output", "remove-cell"]
sure = table["confidence"]
print("the chosen concepts flip the example:", result.flipped)
print("they carry much of the gain:", concepts.carried > 0.3)
print("they do better than random ones:", bool(sure["CoLa-DCE"] > sure["random concepts"]))

# %% [markdown]
# ## What to take away
#
# - LDCE denoises a photo while the classifier pushes, and keeps only the push that the denoiser
#   agrees with.
# - CoLa-DCE is LDCE with a mask on that push. Believe its concepts only as far as they beat random
#   ones, and carry the gain.
# - A flip says what sways this classifier. Whether the picture shows the target is for a judge.
#
# ## Exercises
#
# **1.** The author's code appears to lift the mask below timestep 50, which the paper does not
# mention. In those steps *any* concept may change. The setting `lift_below` does the same, and is
# 0 by default. For a single concept, lift the mask for about the last quarter of the steps. What
# happens to the probability, and to the share that the concept carried?

# %% tags=["solution"]
for one in (grown[0], lab.explain(query, "cola-dce", k=1, lift_below=150)):
    say(
        f"With lift_below={one.settings['lift_below']} the target reaches {one.probability:.0%}, "
        f"and the concept carried {one.details.concepts.carried:.0%}."
    )

# %% [markdown]
# **2.** Break LDCE: write a guidance rule with no consensus filter. Does the picture still flip,
# and does it look more like the target, or less?


# %% tags=["solution"]
def unfiltered(step):
    towards = step.gradient(step.log_odds(step.guess))
    return -21 * step.delta.norm() * towards / towards.norm()


raw = cfxlib.guide(clf, photo, target, unfiltered, diffusion=model, size=result.settings["size"])
show(
    painting_figure(clf, photo, raw.image, target),
    f"The classifier's push with no second opinion ({lab.about}).",
)
