"""Shardwise: elastic training of recommendation models on Ray and TorchRec.

This package has the implementation, which `docs/design.md` describes. Programs import `shardwise` instead.
"""
