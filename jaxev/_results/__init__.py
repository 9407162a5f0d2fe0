"""Results: their tables, plots, files and exports."""
