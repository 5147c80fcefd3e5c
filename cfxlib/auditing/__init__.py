"""What a classifier gets wrong, why, and whether it cheats."""
