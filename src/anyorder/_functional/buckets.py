"""What the layers need to run rows of like length together."""

from anyorder._bridge.buckets import Buckets, Costs, buckets_of_mask, can_be_split, choose_buckets, on_host
from anyorder._torch import has_hooks

__all__ = ["Buckets", "Costs", "buckets_of_mask", "can_be_split", "choose_buckets", "has_hooks", "on_host"]
