"""What every other package shares: element types, source locations, errors, settings and targets."""
