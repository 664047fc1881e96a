"""The Linux transport."""
