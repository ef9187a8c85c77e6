"""Published third-party models. Each requires an optional extra."""
