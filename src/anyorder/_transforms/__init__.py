"""Pure rewrites of a `Scan`: derivatives, what to save, and the schedule. No torch here."""
