"""Which of a classifier's channels carried a change, where, and what they look like."""
