from support.strictness import no_unseen_fallback  # noqa: F401
