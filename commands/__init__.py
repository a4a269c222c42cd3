"""One module for each command of main.py. Only these join the other packages."""
