"""Counterfactuals that a guided diffusion model paints."""
