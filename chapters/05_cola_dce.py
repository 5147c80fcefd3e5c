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
# concepts changed?** LDCE ([Farid et al., 2023](https://arxiv.org/abs/2310.06668)) paints such a
# picture with a diffusion model. CoLa-DCE
# ([Motzkus and Schmid, 2025](https://ceur-ws.org/Vol-4017/)) limits the painting to a few concepts,
# and shows them.
#
# > **Goals**
# >
# > - Steer a diffusion model with a classifier's gradient, and filter that gradient by consensus.
# > - Trace a prediction back with LRP, and use it to choose a target that is near the photo.
# > - Confine the change to $k$ concepts, and test whether they really cause it.
# >
# > About 30 minutes to read, and one or two to run in the `demo` profile.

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
from zennit.composites import LayerMapComposite
from zennit.rules import Epsilon, Pass

import cfxlib
from cfxlib.concepts.channels import concept_layer, layer_gradient, watching
from cfxlib.concepts.relevance import References
from cfxlib.course.exercises import check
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
# A [latent diffusion model](https://arxiv.org/abs/2112.10752) has two parts. An autoencoder
# squeezes a photo into a small grid $z_0$, the **latent**, and back. A **denoiser** is trained to
# look at a noised latent and guess the noise $\epsilon$ that was added:
#
# $$
# z_t = \sqrt{\bar\alpha_t}\, z_0 + \sqrt{1 - \bar\alpha_t}\, \epsilon
# $$
#
# The share of signal $\bar\alpha_t$ falls from 1 to 0 as the time $t$ grows. Given a guess of
# $\epsilon$, this can be solved for a guess of the clean $z_0$, and then written again for a
# slightly earlier time. That is one step of the [DDIM sampler](https://arxiv.org/abs/2010.02502).
# Many steps turn pure noise into a picture. The denoiser can be told a class, or left without one.


# %%
def ddim_step(latents, noise, now, then):
    """From the signal `now` to the signal `then`, given a guess of the noise."""
    clean = (latents - (1 - now) ** 0.5 * noise) / now**0.5
    return then**0.5 * clean + (1 - then) ** 0.5 * noise


def generate(labels, steps=15):
    wanted, no_class = (model.conditions(clf.classes, c) for c in (labels, [None] * len(labels)))
    shape = (len(labels), *model.encode(photo[None], result.settings["size"]).shape[1:])
    latents = seeded_noise(shape, seed).to(model.device)
    for now, then in pairwise(timesteps(model, 0.004, steps)):
        free = model.noise(latents, now, no_class)
        noise = free + 3 * (model.noise(latents, now, wanted) - free)  # the class, made louder
        latents = ddim_step(latents, noise, model.signal(now), model.signal(then))
    return model.decode(latents)


# %% tags=["hide-input"]
some = known_labels(clf, lab.data)[::2][:6]
show(
    sheet([generate(some)], [short(clf.classes[label]) for label in some]),
    f"One unselected sample a class, from pure noise ({lab.data.name}).",
)

# %% [markdown]
# ## LDCE: let the classifier steer
#
# LDCE noises the photo part of the way, and denoises it while the classifier pushes. The danger is
# that a classifier's gradient mostly points to an **adversarial change**: faint patterns that fool
# this one network and mean nothing. So LDCE asks for a second opinion. The denoiser's guess with
# the target class, minus its guess with none, is its own direction towards the target:
#
# $$
# \Delta = \epsilon_c - \epsilon_u
# $$
#
# At each position of the latent, the **consensus filter** keeps the classifier's push only if it
# is within an angle $\gamma$ of $\Delta$.


# %%
def consensus(push, delta):
    """The paper's 45° is for 3 channels; with more, a wider angle lets as much through."""
    angles = torch.cosine_similarity(push, delta, eps=1e-20).clamp(-1, 1).acos().rad2deg()
    return push * (angles <= suited_angle(push.shape[1]))


latent = model.encode(photo[None], result.settings["size"])
passed = consensus(*seeded_noise((2, *latent.shape), seed)).any(1).float().mean()
say(f"Of a push that is pure noise, the filter lets {passed:.0%} of the positions through.")

# %% [markdown]
# Call what is left $u$. With $g_d$ the gradient of the distance to the original, the sampler steps
# with
#
# $$
# \hat\epsilon = \epsilon_u + s\, \lVert\Delta\rVert
# \Big(\lambda_c \frac{u}{\lVert u \rVert} + \lambda_d \frac{g_d}{\lVert g_d \rVert}\Big)
# $$
#
# $\Delta$ gates and scales the push, but is never added: the change is the classifier's.
#
# `cfxlib.guide` runs the DDIM loop from a noised photo. At each step it asks a *guidance rule* what
# to add to $\epsilon_u$, and hands it $\Delta$ and its guess of the finished picture.


# %%
def unit(vector):
    return vector / vector.norm().clamp(min=1e-30)


def guidance(step, score, keep=consensus, scale=3, class_weight=7, distance_weight=0.3):
    """What to add to the noise so that `score` rises. Noise is taken away, hence the minus."""
    push = keep(-step.gradient(score), step.delta)
    pull = step.gradient((step.guess - step.photo).abs().sum())
    return scale * step.delta.norm() * (class_weight * unit(push) + distance_weight * unit(pull))


def my_ldce(clf, photo, distractors, target, *, diffusion, keep=consensus, steps=20, size=None):
    def rule(step):
        return guidance(step, step.log_odds(step.guess), keep)

    return cfxlib.guide(clf, photo, target, rule, diffusion=diffusion, steps=steps, size=size)


painted = lab.explain(query, my_ldce)

# %% tags=["remove-input"]
show(painted.figure(), f"Our LDCE ({lab.about}).")

# %% [markdown]
# The slider shows the sampler's guesses on the way there.

# %% tags=["remove-input"]
HTML(painting_player(clf, photo, painted.details, target))

# %% [markdown]
# The paper takes 191 steps. `guide` takes shortcuts that save time, which chapter 7 lists, and its
# few steps must each push harder: $\lambda_c$ is 7 here, and 2.3 in the paper. The target's log
# odds stand in for its log probability, since the two gradients differ only in length. Two steps
# are enough to check our method against the library's.


# %% tags=["nbval-check-output"]
def agrees(mine, name, **settings):
    usual = {"sampler": "fast", "angle": suited_angle(latent.shape[1]), "distance_weight": 0.3}
    ours = lab.explain(query, mine, steps=2, **settings)
    theirs = lab.explain(query, name, steps=2, **usual, **settings)
    return (ours.image - theirs.image).abs().mean() <= 0.1 * (ours.image - photo).abs().mean()


assert agrees(my_ldce, "ldce")
print("Our LDCE paints the library's picture.")

# %% [markdown]
# ## Relevance, and the near miss
#
# Which class should the photo become? LDCE draws one of its four nearest classes in the WordNet
# taxonomy. CoLa-DCE asks the classifier which photos *it* finds alike, by what each channel does
# for its answer. That is measured by layer-wise relevance propagation, or **LRP**
# ([Bach et al., 2015](https://doi.org/10.1371/journal.pone.0130140)). LRP starts from a class's
# score, and hands it back layer by layer. Each output $k$ divides its relevance among its inputs
# $j$, in proportion to what they added to it:
#
# $$
# R_j = \sum_k \frac{a_j w_{jk}}{\sum_{j'} a_{j'} w_{j'k}}\, R_k
# $$
#
# The sum over $k$ is a backward pass, so autograd does it for any linear layer or convolution.


# %%
def hand_back(layer, inputs, relevance):
    """The relevance of a layer's inputs, from that of its outputs."""
    inputs = inputs.detach().requires_grad_()
    outputs = layer(inputs)
    [spread] = torch.autograd.grad(outputs, inputs, relevance / (outputs + 1e-9))
    return inputs.detach() * spread


# %% [markdown]
# Nothing is lost on the way, which a toy network shows. The library leaves real networks, with
# their skip connections and a variant of this rule for convolutions, to `zennit`. So we check
# against that.

# %% tags=["nbval-check-output"]
torch.manual_seed(0)
first, last = torch.nn.Linear(4, 8, bias=False), torch.nn.Linear(8, 1, bias=False)
toy, inputs = torch.nn.Sequential(first, torch.nn.ReLU(), last), torch.rand(4).requires_grad_()
score = toy(inputs).detach()
relevance = hand_back(first, inputs, hand_back(last, first(inputs).relu(), score))

with LayerMapComposite([(torch.nn.Linear, Epsilon()), (torch.nn.ReLU, Pass())]).context(toy) as net:
    assert torch.allclose(relevance, torch.autograd.grad(net(inputs), inputs, score)[0], atol=1e-4)
print(f"The score is {score.item():.3f}, and the inputs' relevance sums to {relevance.sum():.3f}.")

# %% [markdown]
# Stop at the concept layer, and sum over space: a photo is now one number a channel. The **near
# miss** is the nearest training photo that the model puts in another class, and that class is the
# target.


# %%
def near_miss(own, others, predictions, source):
    """The place of the nearest of `others` (N, channels) that is not predicted as `source`."""
    distances = (others - own).norm(dim=1)
    return int(distances.masked_fill(predictions == source, torch.inf).argmin())


encodings, predictions = references.encoded  # (N, 2, channels): activation, then relevance
[own], _ = references.relevance.encode(photo[None])
nearest = near_miss(own[1], encodings[:, 1], predictions, query.source)
assert predictions[nearest] == choose_target("attribution", clf, photo, references, lab.data, seed)

# %% tags=["remove-input"]
names = [short(clf.classes[label]) for label in (query.source, predictions[nearest])]
show(
    sheet([[photo, lab.data.train[nearest].image(clf.geometry)]], names),
    f"The query, and its near miss among {len(predictions):,} photos ({lab.about}).",
)

# %% [markdown]
# `cfxlib.explain` gives `cola-dce` this target when it has data and none is asked for. This chapter
# keeps the targets of the swap chapters, so that both families answer the same questions.
#
# ## Concepts, and their places
#
# Take the gradient of the target's score at the concept layer, once, on the original photo. Sum it
# over space, and keep the $k$ channels with the largest absolute sums. The *spatial mask* also
# drops the positions at which a channel's gradient is under 0.4 of its peak.


# %%
def concept_mask(slope, k, at_random=False, seed=0):
    """Theta, from the gradient (C, h, w) at the layer. Channels drawn at random are a control."""
    strength = seeded_noise([len(slope)], seed) if at_random else slope.sum((1, 2)).abs()
    theta = slope.abs() >= 0.4 * slope.abs().amax((1, 2), keepdim=True)
    theta[strength.argsort(descending=True)[k:]] = False
    return theta


theta = concept_mask(layer_gradient(clf, photo, target, concept_layer(clf)), k)
say(f"At {concept_layer(clf)}, the mask leaves {int(theta.sum()):,} of {theta.numel():,} numbers.")

# %% [markdown]
# During sampling, only the gradient that passes this mask $\theta$ goes on from the layer's output
# $A$ towards the image:
#
# $$
# g_c = \Big(\theta \circ \frac{\partial \log p(c' \mid x)}{\partial A}\Big)
# \frac{\partial A}{\partial x}
# $$


# %% tags=["nbval-check-output"]
def my_cola_dce(
    clf, photo, distractors, target, *, diffusion, seed, k, at_random=False, steps=20, size=None
):
    layer = concept_layer(clf)
    theta = concept_mask(layer_gradient(clf, photo, target, layer), k, at_random, seed)

    def rule(step):
        with watching(clf.network, layer) as seen:  # seen[0] is A
            score = step.log_odds(step.guess)
        [at_layer] = torch.autograd.grad(score, seen[0])
        return guidance(step, (theta * at_layer * seen[0]).sum())  # its gradient is g_c

    return cfxlib.guide(clf, photo, target, rule, diffusion=diffusion, steps=steps, size=size)


assert agrees(my_cola_dce, "cola-dce", k=k)
print("Our CoLa-DCE paints the library's picture.")

# %% [markdown]
# The last gradient starts from the layer's own tensor. Zeroing the gradient with a hook would not
# do in a ResNet, where most of it flows *around* the layer through the skip connection.
#
# ## Do the concepts cause the change?
#
# A figure that names concepts claims that they are the cause. Test that with a control: the same
# method, through $k$ channels drawn at random. If those flip as many photos, the names mean
# nothing. **Confidence** is the target's mean probability in the end. The table also asks a
# **judge**, a second classifier that never guides. A flip that only the guiding classifier believes
# may be adversarial.

# %%
rows = {"my_ldce": my_ldce, "my_cola_dce": my_cola_dce}
rows["random concepts"] = (my_cola_dce, {"at_random": True})
table = lab.compare(rows, fid=False, k=k)

# %% tags=["remove-input"]
show_results(table, ["flip_rate", "confidence", "judge_rate"], f"With k = {k} ({lab.about}).")
say(contrast(table, "confidence", "random concepts", "my_cola_dce"))

# %% [markdown]
# A second test looks inside the network. Run it on the *original* photo, but copy the $k$ channels'
# activations in from the counterfactual. The share of the gain in the target's log odds that comes
# back is what those concepts **carried**. Copying one channel at a time gives the bars of the
# opening figure. `cfxlib.trace_concepts` measures both, for any two pictures.

# %%
traced = cfxlib.trace_concepts(clf, photo, result.image, target, k)
shared = set(traced.channels.tolist()) & set(concepts.channels.tolist())
say(
    f"CoLa-DCE's {k} concepts carried {concepts.carried:.0%} of the gain. Asked afterwards, with "
    f"only the two pictures to go by, the library names {len(shared)} of them again."
)

# %% [markdown]
# A few photos cannot settle a rate, so here are stored results of the library's methods on many,
# with $k = 20$.

# %% tags=["remove-input"]
larger = stored("painting", data="toybirds")
both = larger.merge(stored("families"), "outer", sort=False)
show_results(
    both.query("row.str.startswith('cola-dce')").sort_values("data", kind="stable"),
    ["flip_rate", "carried"],
    "The chosen concepts against random ones (stored results).",
)
say("On the toybirds: " + contrast(larger, "flip_rate", "cola-dce", "cola-dce, random concepts"))

# %% [markdown]
# ## How many concepts, and where does the change go?
#
# Fewer concepts are easier to read, but leave the classifier less to push with. The paper's Figure
# 4 shows pictures as $k$ grows, and its Figure 5 finds that concepts make the change more local.
# These difference maps have one brightness scale.

# %% tags=["hide-input"]
grown = {f"k = {n}": lab.explain(query, my_cola_dce, k=n) for n in sorted({1, k})}
grown["every concept: LDCE"] = painted
images = [one.image for one in grown.values()]
titles = [f"{name}, {one.probability:.0%}" for name, one in grown.items()]
show(
    sheet([images, [difference(photo, image) for image in images]], titles),
    f"Our pictures and the probability of {short(result.target)}, over what changed ({lab.about}).",
)
say("In the stored toybirds: " + contrast(larger, "truth_share", "ldce", "cola-dce"))

# %% [markdown]
# Do not expect much of the masks here. The push is scaled to the same length whatever was masked,
# and each position of the concept layer sees most of the photo.
#
# The paper's Figure 3a plots $k$ against the share that flips, and against **FID**, a distance
# between edited and unedited photos that chapter 6 explains. On ImageNet its flips climb from 0.74
# to 0.90 as $k$ goes from 10 to 200, and its FID from 43.3 to 45.0.

# %% tags=["remove-input"]
sweep = stored("concepts", data="toybirds").query("row.str.endswith(', spatial')")
show(
    curves(sweep, ["flip_rate", "carried", "fid"], "concepts k", log=True),
    f"Stored results, the same for any k above (toybirds, n = {sweep.n.iloc[0]}). The bands on "
    "the first two panels are 95% intervals.",
)

# %% [markdown]
# ## A mistake, explained
#
# When the classifier is wrong, make the *true* class the target. The counterfactual then shows
# what the model was missing, as in the paper's Figure 6.

# %% tags=["hide-input"]
labels, tests = known_labels(clf, lab.data), lab.data.test
beliefs = predict(clf, tests)
truths = torch.tensor([labels[sample.label] for sample in tests])
worst_first = beliefs[range(len(tests)), truths].argsort()
if mistakes := int((beliefs.argmax(1) != truths).sum()):
    index = worst_first[mistakes // 2]
    asked = Query(tests[index], int(beliefs[index].argmax()), int(truths[index]), [], seed)
    mended = lab.explain(asked, "cola-dce", k=k)
    pictures = mended.original.image, mended.image
    show(
        painting_figure(clf, *pictures, asked.target, mended.details.concepts, references, 2),
        f"The median of {mistakes} mistakes: it is a {short(mended.target)} ({lab.about}).",
    )

# %% [markdown]
# ## Where it fails
#
# That the concepts cause the flip does not make the picture true. The push is the classifier's, so
# it uses whatever the classifier answers to: a tint on the belly, a leaf, a blur in the background.
# Colours change readily. Shapes, such as a beak or a tail, often come out as a smudge.

# %% tags=["remove-input"]
layers, placed = stored("layers"), "first concept in a true part"
papers, accepted, rejected = (
    value(layers, "layer4.1.conv1, the paper's", placed + which)
    for which in ("", ", if accepted", ", if rejected")
)
say(
    f"On the stored toybirds cola-dce flips {value(larger, 'cola-dce', 'flip_rate'):.1%}, but the "
    f"judge sees the target in {value(larger, 'cola-dce', 'judge_rate'):.0%}. The first concept's "
    f"map peaks in a part that truly differs in {papers:.0%}: in {accepted:.0%} of the pictures "
    f"that a second judge accepts, and {rejected:.0%} of the rest. Concepts from an earlier layer, "
    f"layer3, score {value(layers, 'layer3', placed):.0%}."
)

# %% [markdown]
# A small diffusion model also cannot paint what it has not learnt. The one that the `photos`
# profile trains on a CPU paints smears on real birds, not feathers. So one number can say that a
# method works while another says that it does not. The next chapter asks which to believe.

# %% tags=["nbval-check-output", "remove-cell"]
sure = table["confidence"]
print("the chosen concepts flip the example:", result.flipped)
print("they carry much of the gain:", concepts.carried > 0.3)
print("they do better than random ones:", bool(sure["my_cola_dce"] > sure["random concepts"]))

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
# **1.** The consensus filter is all or nothing. Write a soft one, which multiplies the push at each
# position by its cosine to $\Delta$, or by 0 where that is negative.


# %% tags=["starter"]
def soft_consensus(push, delta):
    """Both are (1, channels, h, w)."""


# %% tags=["check"]
if check(soft_consensus):
    softer = lab.explain(query, my_ldce, keep=soft_consensus)
    show(softer.figure(), f"LDCE with a soft filter ({lab.about}).")

# %% [markdown]
# **2.** The author's code appears to lift the concept mask below timestep 50, which the paper does
# not mention. In those steps *any* concept may change. The setting `lift_below` of `cola-dce` does
# the same, and is 0 by default. For a single concept, lift the mask below timestep 150. What
# happens to the probability, and to the share that the concept carried?
#
# The [solutions](solutions/05_cola_dce.py) stand apart.
