# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Evaluation
#
# **1.** Unlike the usual interval, it has a width even when every query flips.


# %% tags=["answer"]
def wilson(flips, n):
    p, z = flips / n, 1.96
    centre, reach = p + z**2 / (2 * n), z * (p * (1 - p) / n + z**2 / (4 * n**2)) ** 0.5
    return [(centre + side * reach) / (1 + z**2 / n) for side in (-1, 1)]


# %% [markdown]
# **2.** Change nothing.

# %%
codec, real = painting.painter, features[:8]
size = painting.profile.settings.get("size")
round_trip = [codec.decode(codec.encode(one[None], size))[0].clamp(0, 1) for one in unedited[:8]]
nothing = realism.realism(real, real)
floor = fid(real, realism.inception_features(round_trip, lab.clf.device))
say(
    f"That scores FID {abs(nothing['fid']):.0f}, but sFID {nothing['sfid']:.0f}. The round trip "
    f"alone scores FID {floor:.0f} (n = {len(real)}), the floor for the paper's sampler. The fast "
    "one adds only its change to the original, and so can go below it."
)
