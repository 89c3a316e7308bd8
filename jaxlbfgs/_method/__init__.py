"""The transition and its parts. It sees neither `fun` nor raw input."""
