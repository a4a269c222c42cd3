"""One module for each command. Each has a `run` that takes its flags."""
