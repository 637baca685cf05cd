"""A WGAN-GP with an SRU critic. It is a command, `python -m anyorder.demo`, and has no public names."""
