"""Queries, metrics, resumable runs and their tables."""
