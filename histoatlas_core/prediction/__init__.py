"""Predictive models: the binary classifier, prognostic models and the transport test."""
