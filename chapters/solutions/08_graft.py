# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 8. Grafts
#
# **1.** The ratio of two weighted sums is that factor.


# %% tags=["answer"]
def relit(donor, photo, mask):
    return (donor * (photo * mask).sum() / (donor * mask).sum()).clamp(0, 1)


# %% [markdown]
# No factor can tell a dim light from a dark bird, so this would turn a white belly grey to suit a
# black one. That is why the library leaves colours alone.
#
# **2.** A larger lead takes more parts, until there are none left.

# %%
for wanted in (0.0, 5.0):
    one = lab.explain(asked, my_graft, lead=wanted)
    say(f"A lead of {wanted:.0f} changes {one.record()['area']:.1%}. {one.outcome}")
