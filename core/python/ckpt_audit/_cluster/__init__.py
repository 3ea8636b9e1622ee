"""Scans parts on a cluster, for the binary."""
