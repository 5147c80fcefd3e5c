"""Figures. Each function returns a Matplotlib figure that pyplot does not hold on to."""
