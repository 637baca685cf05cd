"""How much `fuse` gains on loops from public packages, and on the idioms of public reports."""
