"""Random loops inside random callers, with `fuse` and without. Only anyorder's public names are used."""
