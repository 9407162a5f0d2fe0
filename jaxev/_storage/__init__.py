"""Files and their formats. Nothing here knows the classes of results."""
