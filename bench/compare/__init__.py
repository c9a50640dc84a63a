"""Times Lockstep and vLLM in turn, on one checkpoint and with one client."""
