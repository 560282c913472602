"""Measuring the wait for data inside a real `Model.fit`."""
