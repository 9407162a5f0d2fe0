"""The command line: commands, model files and progress."""
