"""From a launch to running code: arguments, specialisation, caches and the choice of back end."""
