"""Grafts: real parts of the target's photos, put where the same parts are in the query."""
