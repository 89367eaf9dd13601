"""The task master, table servers and workers, on Ray and Kubernetes. docs/cluster.md.

This imports nothing, so that a server or a master starts without torch.
"""
