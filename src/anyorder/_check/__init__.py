"""The gradient checker. It works on anyone's code, so it uses nothing else of this package."""
