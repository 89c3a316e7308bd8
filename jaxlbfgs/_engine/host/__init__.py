"""Pause the loop for the progress bar, the callback, the clock and Ctrl-C."""
