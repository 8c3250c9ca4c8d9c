"""The fused route, whatever the two frameworks: its programs, its cache's keys and its check."""
