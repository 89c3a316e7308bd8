"""Check the input, trace `fun`, run the loop, and word the result."""
