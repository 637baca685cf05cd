"""Notes a step's torch calls on a tape. This runs on every call of `scan`, so it does as little as it can."""
