"""The transition and its parts. Other packages read its state through `access`, and change it through `lifecycle`."""
