from support.mock_device import installing

# A process has a mock device from its start or not at all, so `test_mocks.py` runs those in others.
collect_ignore = ["on_mock" if installing.KIND is None else "test_mocks.py"]
