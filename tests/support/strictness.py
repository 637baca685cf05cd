"""No test passes on a fallback that it did not ask for. pyproject.toml makes the warning an error."""

import pytest

from anyorder._backends.warning import forget_warnings


@pytest.fixture(autouse=True)
def no_unseen_fallback(monkeypatch):
    forget_warnings()
    # For child processes, which read this before they can import a category.
    monkeypatch.setenv("PYTHONWARNINGS", "error:anyorder is using")
