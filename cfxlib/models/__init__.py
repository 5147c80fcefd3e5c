"""Classifiers split into features and head, and the helper networks."""
