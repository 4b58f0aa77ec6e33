"""What the passes and the verifier know of a program. An analysis changes nothing."""
