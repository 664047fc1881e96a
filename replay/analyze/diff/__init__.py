"""How two results differ."""
