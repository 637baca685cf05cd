"""Twelve recurrences, each as its field writes it. They are examples to copy, and no part of the API."""
