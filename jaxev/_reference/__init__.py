"""The normalised density at the foot of the ladder: its families, and their fitting."""
