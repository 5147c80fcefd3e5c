"""Counterfactuals that swap feature cells in from other photos."""
