"""From the user's input to a state and an objective, and from a state to a result and its message."""
