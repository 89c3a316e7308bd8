"""The loop, its layouts for batches, the host loop that pauses it, and its derivative rule."""
