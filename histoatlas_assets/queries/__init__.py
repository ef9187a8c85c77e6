"""Read current results for the API, the exports and the explorer."""
