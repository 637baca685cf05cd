import sys

import pytest
from support.mock_device.installing import install

kind, *arguments = sys.argv[1:] or [None]
if kind not in ("cuda", "mps"):
    sys.exit("usage: python -m support.mock_device {cuda,mps} [pytest's arguments]")
install(kind)
sys.exit(pytest.main(arguments))
