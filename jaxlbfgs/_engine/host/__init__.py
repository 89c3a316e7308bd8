"""Pause the loop for the progress bar, the callback and Ctrl-C."""
