"""A run: its parts, assembled, and what can be done with them."""
