"""Tables, plots and exports. Nothing here knows the classes of results."""
