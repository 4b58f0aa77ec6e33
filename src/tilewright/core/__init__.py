"""What every other package shares: element types, source locations, errors, settings and targets."""

VERSION = "0.2.0"
