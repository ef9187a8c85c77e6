"""The explorer: a web application for one study's results, served on the loopback interface.

A function in ``views`` or ``slides`` queries a ``ResultsSnapshot`` and renders a template, which escapes every value.
Charts are sent as JSON, and ``static/chart.js`` makes them interactive. Names from the user's data appear only in the
query string of a URL, never in its path.
"""
